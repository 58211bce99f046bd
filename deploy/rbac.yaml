# All that Airflow's workers and triggerers need in the namespace where jobs run. Apply it there,
# and bind it to them:
#
#   kubectl apply -n NAMESPACE -f deploy/rbac.yaml
#   kubectl create rolebinding kinetic-airflow -n NAMESPACE --role kinetic-airflow \
#       --serviceaccount AIRFLOW_NAMESPACE:NAME   # or --user GOOGLE_SERVICE_ACCOUNT_EMAIL
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kinetic-airflow
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Only for the command `jobs preempt`.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # patch hands them to a restart's Job, so that they are deleted with it.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create, patch, delete]
