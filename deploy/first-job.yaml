# airflow-mpi run deploy/first-job.yaml
kind: mpi
name: first-job
image: airflow-mpi-demo:dev
workers: 2
command: [python, -m, mpi4py.bench, helloworld]

# Not root, so the job also runs where Pod Security `restricted` is enforced.
pod:
  security_context:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  container_security_context:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
