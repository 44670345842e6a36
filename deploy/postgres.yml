# docker compose -f docker-compose.yml -f postgres.yml up --scale node=3
#
# Two masters on PostgreSQL behind nginx. The name `master` resolves to both, so nodes join both.
services:
  keys:
    command:
      - sh
      - -ec
      - |
        hostler keys /keys/client/admin /keys/client/inference /keys/cluster/token /keys/database/password
        umask 077
        echo "postgresql://hostler:$$(cat /keys/database/password)@postgres/hostler" >/keys/database/url
    volumes:
      - database-key:/keys/database

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    restart: unless-stopped
    depends_on:
      keys: {condition: service_completed_successfully}
    environment:
      POSTGRES_USER: hostler
      POSTGRES_PASSWORD_FILE: /keys/database/password
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=hostler]
      interval: 3s
      retries: 20
    volumes:
      - database-key:/keys/database:ro
      - database:/var/lib/postgresql/data

  master:
    scale: 2
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      HOSTLER_STORE_URL_FILE: /keys/database/url
    ports: !reset []
    volumes:
      - database-key:/keys/database:ro

  balancer:
    image: ${NGINX_IMAGE:-nginxinc/nginx-unprivileged:stable}
    restart: unless-stopped
    depends_on: [master]
    ports:
      - "${HOSTLER_PORT:-127.0.0.1:8080}:8080"
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro

volumes:
  database-key:
  database:
