"""An event-sourced order service on natsoc and FastAPI. See README.md."""
