# The account to which the roles in this folder are bound. Apply them in the namespace where jobs run:
#   kubectl apply --namespace training --filename deploy/rbac
apiVersion: v1
kind: ServiceAccount
metadata:
  name: airflow-mpi
