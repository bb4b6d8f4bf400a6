# docker compose -f deploy/compose.yaml -f deploy/compose.cuda.yaml up --build
services:
  transom:
    build:
      args:
        DEVICE: cuda
    image: transom:cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
