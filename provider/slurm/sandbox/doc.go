// Package sandbox makes what a pod's containers share inside its job: volumes, names and sysctls.
//
// It runs as root of the pod's user namespace, which has one user and one group, and in mount,
// UTS and IPC namespaces of the pod's own. Each container sees that user and group as its own,
// so no file here has an owner but the container that looks at it, and fsGroup changes only modes.
package sandbox
