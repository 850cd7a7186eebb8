// Package kubeadm proves a cluster with no kubelet: `kubeadm init` makes a control plane of
// static pods on one container node, which then joins it. All of it is in namespaces that
// end with the test.
//
// Run it with `make test-kubeadm`.
package kubeadm
