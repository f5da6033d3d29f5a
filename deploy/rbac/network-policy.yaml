# Optional: jobs with `network_policy=True`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-mpi-network-policy
rules:
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-mpi-network-policy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-mpi-network-policy}
subjects:
  - {kind: ServiceAccount, name: airflow-mpi}
