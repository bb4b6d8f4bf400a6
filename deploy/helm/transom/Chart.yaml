apiVersion: v2
name: transom
description: Transom replicas behind a cache-aware router
version: 0.2.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
