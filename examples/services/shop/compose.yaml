services:
  app:
    build: .
    environment:
      DATABASE_URL: postgres://shop:shop@db/shop
    depends_on:
      db:
        condition: service_healthy

  db:
    image: postgres:15
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: shop
    volumes:
      - ./db:/docker-entrypoint-initdb.d:ro
      - data:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready --username shop
      interval: 10s

volumes:
  data:
