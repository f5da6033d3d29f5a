# Optional: objects that stand beside the job in a `manifest`. Add any other kinds that yours hold.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-mpi-manifests
rules:
  # OpenShift lets only those who may delete an object add an owner to it, as a second run does.
  - apiGroups: [""]
    resources: [configmaps, secrets, services]
    verbs: [create, get, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-mpi-manifests
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-mpi-manifests}
subjects:
  - {kind: ServiceAccount, name: airflow-mpi}
