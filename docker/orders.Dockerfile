# The example order service. Build it from the repository's root:
#   docker build -f docker/orders.Dockerfile .
# Run it with ORDERS_TOKEN, or it answers nothing from outside the container but health checks.

FROM python:3.13-slim AS build
WORKDIR /source
COPY examples/orders/requirements.txt ./
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY natsoc natsoc
RUN /venv/bin/pip install --no-cache-dir ".[privacy,sql]"

FROM python:3.13-slim
COPY --from=build /venv /venv
COPY examples/orders /app/orders
RUN useradd --uid 10001 --create-home orders
# compose.yaml keeps the token in a volume here, and a new volume gets this folder's owner.
RUN install --directory --owner orders /var/lib/orders
USER 10001
WORKDIR /home/orders
ENV PATH=/venv/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1
EXPOSE 8000
CMD ["uvicorn", "--factory", "orders.app:create_app", "--host", "0.0.0.0", "--port", "8000"]
