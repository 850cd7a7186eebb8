# Lets nodes join with a bootstrap token and renew their certificates, on a cluster
# that kubeadm did not make:
#
#   kubectl apply -f deploy/kubernetes/join.yaml
#
# The API server needs --enable-bootstrap-token-auth, the Node authorizer and the
# NodeRestriction plugin; the controller manager must sign client certificates.
# Serving certificates are never approved automatically.

# A token's holder may ask for a certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet:request-node-certificate
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-bootstrapper
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:bootstrappers
---
# That request is approved, for any node name. Leave this binding out to approve
# each new node yourself, with kubectl certificate approve.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet:approve-joins
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:certificates.k8s.io:certificatesigningrequests:nodeclient
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:bootstrappers
---
# A node's request to renew its own certificate is approved.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet:approve-renewals
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:certificates.k8s.io:certificatesigningrequests:selfnodeclient
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
