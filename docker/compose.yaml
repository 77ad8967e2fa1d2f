# One node, on port 4222:
#   docker compose -f docker/compose.yaml up --wait
# Three nodes, on ports 4223 to 4225:
#   docker compose -f docker/compose.yaml --profile cluster up --wait nats-1 nats-2 nats-3
# Two copies of the example order service, on ports 8001 and 8002, with one node and PostgreSQL:
#   docker compose -f docker/compose.yaml --profile orders up --build --wait
# They make a random token at their first start, unless you set ORDERS_TOKEN. To print it:
#   docker compose -f docker/compose.yaml --profile orders exec orders-1 cat /var/lib/orders/token
#
# This file is for development: NATS has no password, and PostgreSQL has a default one.

name: natsoc

x-nats: &nats
  # The health check needs wget, which only the Alpine variant of the image has.
  image: ${NATS_IMAGE:-nats:2.15-alpine}
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 2s
    timeout: 2s
    retries: 30

x-orders: &orders
  profiles: [orders]
  build:
    context: ..
    dockerfile: docker/orders.Dockerfile
  # A request to a published port does not reach the container from loopback, so it needs a token.
  entrypoint: [sh, /etc/orders/with-token, /var/lib/orders/token]
  command: [uvicorn, --factory, "orders.app:create_app", --host, 0.0.0.0, --port, "8000"]
  volumes:
    - ./with-token:/etc/orders/with-token:ro,z
    - orders-token:/var/lib/orders
  environment:
    ORDERS_NATS_URL: nats://nats:4222
    ORDERS_DATABASE_URL: postgresql+asyncpg://orders:${POSTGRES_PASSWORD:-orders}@postgres/orders
    ORDERS_PAY_WITHIN: ${ORDERS_PAY_WITHIN:-}
    ORDERS_MASTER_KEY: ${ORDERS_MASTER_KEY:-}
    ORDERS_TOKEN: ${ORDERS_TOKEN:-}
  depends_on:
    nats: {condition: service_healthy}
    postgres: {condition: service_healthy}
  restart: on-failure
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
    interval: 5s
    timeout: 10s
    retries: 12

services:
  nats:
    <<: *nats
    command: [--config, /etc/natsoc/nats.conf, --http_port, "8222"]
    ports: ["127.0.0.1:4222:4222", "127.0.0.1:8222:8222"]
    volumes:
      - ./nats.conf:/etc/natsoc/nats.conf:ro,z
      - nats:/data

  nats-1:
    <<: *nats
    profiles: [cluster]
    command: [--config, /etc/natsoc/cluster.conf, --http_port, "8222", --name, nats-1]
    ports: ["127.0.0.1:4223:4222", "127.0.0.1:8223:8222"]
    volumes:
      - ./nats.conf:/etc/natsoc/nats.conf:ro,z
      - ./cluster.conf:/etc/natsoc/cluster.conf:ro,z
      - nats-1:/data

  nats-2:
    <<: *nats
    profiles: [cluster]
    command: [--config, /etc/natsoc/cluster.conf, --http_port, "8222", --name, nats-2]
    ports: ["127.0.0.1:4224:4222", "127.0.0.1:8224:8222"]
    volumes:
      - ./nats.conf:/etc/natsoc/nats.conf:ro,z
      - ./cluster.conf:/etc/natsoc/cluster.conf:ro,z
      - nats-2:/data

  nats-3:
    <<: *nats
    profiles: [cluster]
    command: [--config, /etc/natsoc/cluster.conf, --http_port, "8222", --name, nats-3]
    ports: ["127.0.0.1:4225:4222", "127.0.0.1:8225:8222"]
    volumes:
      - ./nats.conf:/etc/natsoc/nats.conf:ro,z
      - ./cluster.conf:/etc/natsoc/cluster.conf:ro,z
      - nats-3:/data

  postgres:
    image: postgres:17-alpine
    profiles: [orders]
    environment:
      POSTGRES_USER: orders
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-orders}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that runs during the first set-up has only a Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, orders]
      interval: 2s
      timeout: 2s
      retries: 30

  orders-1:
    <<: *orders
    ports: ["127.0.0.1:8001:8000"]

  orders-2:
    <<: *orders
    ports: ["127.0.0.1:8002:8000"]

volumes:
  nats:
  nats-1:
  nats-2:
  nats-3:
  orders-token:
  postgres:
