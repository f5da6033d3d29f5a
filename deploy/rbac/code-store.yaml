# Optional: jobs with large code in `code.store`. The link by which new pods get it is renewed in the job's Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-mpi-code-store
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-mpi-code-store
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-mpi-code-store}
subjects:
  - {kind: ServiceAccount, name: airflow-mpi}
