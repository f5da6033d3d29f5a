# Airflow, this provider and a one-node Kubernetes, for trying things out. See docs/install.md.
#
#   docker compose up --detach
#   docker compose exec api-server cat /secrets/passwords.json    # for http://127.0.0.1:8080
name: airflow-mpi

x-airflow: &airflow
  build:
    context: .
    dockerfile: deploy/compose/Dockerfile
  environment:
    AIRFLOW_CONFIG: /secrets/airflow.cfg
    AIRFLOW__CORE__AUTH_MANAGER: airflow.api_fastapi.auth.managers.simple.simple_auth_manager.SimpleAuthManager
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /secrets/passwords.json
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__PARALLELISM: 8
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__DAGS_FOLDER: /opt/airflow/dags
    AIRFLOW__CORE__LOAD_EXAMPLES: "false"
    AIRFLOW_CONN_KUBERNETES_DEFAULT: >-
      {"conn_type": "kubernetes", "extra": {"kube_config_path": "/secrets/kubeconfig", "namespace": "default"}}
  volumes:
    - ./dags:/opt/airflow/dags:ro
    - logs:/opt/airflow/logs
    - secrets:/secrets

x-component: &component
  <<: *airflow
  restart: on-failure
  depends_on:
    migrate: {condition: service_completed_successfully}
    connect: {condition: service_completed_successfully}
    api-server: {condition: service_healthy}

services:
  api-server:
    <<: *component
    command: [api-server]
    ports: ["127.0.0.1:${AIRFLOW_PORT:-8080}:8080"]
    depends_on:
      migrate: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8080/api/v2/version"]
      interval: 5s
      start_period: 5m

  scheduler:
    <<: *component
    command: [scheduler]

  dag-processor:
    <<: *component
    command: [dag-processor]

  triggerer:
    <<: *component
    command: [triggerer]

  postgres:
    image: postgres:16
    environment:
      POSTGRES_USER: airflow
      POSTGRES_DB: airflow
      POSTGRES_PASSWORD_FILE: /secrets/postgres-password
    volumes:
      - postgres:/var/lib/postgresql/data
      - secrets:/secrets:ro
    restart: on-failure
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      # Over TCP, because the server that initializes the database answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=airflow]
      interval: 2s
      start_period: 2m

  k3s:
    image: rancher/k3s:v1.34.3-k3s1
    command: [server, --tls-san=k3s, "--disable=traefik,servicelb,metrics-server"]
    hostname: k3s
    privileged: true
    tmpfs: [/run, /var/run]
    volumes:
      - k3s:/var/lib/rancher/k3s
      - k3s-config:/etc/rancher
      # k3s imports the archives that it finds here.
      - images:/var/lib/rancher/k3s/agent/images
    restart: on-failure
    depends_on:
      demo-image: {condition: service_completed_successfully}
    healthcheck:
      # Ranks find each other by name, so the cluster is of use once its DNS is.
      test: [CMD, kubectl, wait, --namespace=kube-system, --for=condition=Available, deployment/coredns, --timeout=5s]
      interval: 5s
      start_period: 10m

  # The rest are steps that run to their end at each start.

  secrets:
    image: python:3.12-slim
    command: [python, /steps/make_secrets.py, /secrets, "postgres:5432"]
    volumes:
      - ./deploy/compose:/steps:ro
      - secrets:/secrets

  migrate:
    <<: *airflow
    command: [db, migrate]
    depends_on:
      postgres: {condition: service_healthy}

  # The demo image packs itself for k3s, which needs neither a registry nor Docker's socket.
  demo-image:
    build: deploy
    command: [python, /steps/pack_image.py, "airflow-mpi-demo:dev", /images/demo.tar]
    volumes:
      - ./deploy/compose:/steps:ro
      - images:/images

  connect:
    image: python:3.12-slim
    command:
      - sh
      - -c
      - umask 027 && sed 's|//127.0.0.1:|//k3s:|' /etc/rancher/k3s/k3s.yaml > /secrets/kubeconfig
    volumes:
      - k3s-config:/etc/rancher:ro
      - secrets:/secrets
    depends_on:
      k3s: {condition: service_healthy}

volumes:
  images:
  k3s:
  k3s-config:
  logs:
  postgres:
  secrets:
