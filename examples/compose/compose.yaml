# The registry and the shop. Choose two tokens, here or in a .env file beside this one:
#
#   ADMIN_TOKEN=$(openssl rand -hex 24) APP_TOKEN=$(openssl rand -hex 24) docker compose up --build
#
# The console is at http://localhost:7750, and the shop at http://localhost:8000/items/tea.

x-image: &image
  build: {context: ../.., dockerfile: examples/compose/Dockerfile}
  init: true

x-app: &app
  <<: *image
  environment:
    DISCOVERY_URL: native://registry:7750
    DISCOVERY_TOKEN: ${APP_TOKEN:?choose a token for the apps}

services:
  registry:
    <<: *image
    command: discovery serve --host 0.0.0.0 --port 7750 --data-dir /data
    environment:
      DISCOVERY_SERVER_ADMIN_TOKEN: ${ADMIN_TOKEN:?choose a token for operators}
      DISCOVERY_SERVER_REGISTER_TOKEN: ${APP_TOKEN:?choose a token for the apps}
    ports: ["127.0.0.1:7750:7750"]
    volumes: ["registry:/data"]

  # No depends_on: an app that starts before the registry serves at once, and is listed when it can be.
  storefront:
    <<: *app
    command: gunicorn --bind 0.0.0.0:8000 --threads 4 storefront:app
    ports: ["127.0.0.1:8000:8000"]

  orders:
    <<: *app
    command: uvicorn --host 0.0.0.0 --port 8000 orders:app
    deploy: {replicas: 2}

  inventory:
    <<: *app
    command: gunicorn --bind 0.0.0.0:8000 --threads 4 "inventory:create_app()"
    deploy: {replicas: 2}

volumes:
  registry:
