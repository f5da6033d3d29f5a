# Optional: jobs with `tensorboard`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-mpi-tensorboard
rules:
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [services]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-mpi-tensorboard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-mpi-tensorboard}
subjects:
  - {kind: ServiceAccount, name: airflow-mpi}
