// Package namespace makes a pod's namespaces and pins them with bind mounts,
// so that no process has to hold them.
package namespace
