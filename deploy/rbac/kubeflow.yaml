# Running jobs through a Kubeflow controller: backend="kubeflow". Drop the kinds that you do not use.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-mpi-kubeflow
rules:
  - apiGroups: [kubeflow.org]
    resources: [mpijobs, mxjobs, chainerjobs, pytorchjobs]
    verbs: [create, get, list, watch, patch, delete]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [create, get, list, watch, patch, delete]
  # Finding a native attempt of the same job, and stopping a launcher that the controller made.
  # Creating and deleting the Jobs that keep a job off a node that has failed it.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  # These are removed with the job that owns them.
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  # Under Kueue, a job is paused through its Workload.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list, patch]
  # Optional. Containers without resources get small requests only if no LimitRange is seen to have a say.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-mpi-kubeflow
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-mpi-kubeflow}
subjects:
  - {kind: ServiceAccount, name: airflow-mpi}
