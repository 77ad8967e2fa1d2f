# One node, on port 4222:
#   docker compose -f docker/compose.yaml up --wait
# Three nodes, on ports 4223 to 4225:
#   docker compose -f docker/compose.yaml --profile cluster up --wait nats-1 nats-2 nats-3

name: natsoc

x-nats: &nats
  # The health check needs wget, which only the Alpine variant of the image has.
  image: ${NATS_IMAGE:-nats:2.15-alpine}
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 2s
    timeout: 2s
    retries: 30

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

volumes:
  nats:
  nats-1:
  nats-2:
  nats-3:
