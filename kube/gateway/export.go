package gateway

import (
	"fmt"
	"strings"
)

// ExportLabel opens a Service to offloaded pods.
const ExportLabel = "virtual-kubelet.io/export"

// Scope says whose pods may reach a Service.
type Scope int

// The scopes, from the narrowest.
const (
	NotExported Scope = iota
	OwnNamespace
	AllNamespaces
)

// ParseScope reads the value of ExportLabel, which is empty for a Service without it. A wrong value exports nothing.
func ParseScope(value string) (Scope, error) {
	switch strings.ToLower(value) {
	case "", "false":
		return NotExported, nil
	case "true":
		return OwnNamespace, nil
	case "all":
		return AllNamespaces, nil
	}
	return NotExported, fmt.Errorf("the label %s is %q, and must be true, all or false", ExportLabel, value)
}

// Admits reports whether a Service with this scope is open to a pod, given their namespaces.
func (s Scope) Admits(service, pod string) bool {
	return s == AllNamespaces || s == OwnNamespace && service == pod
}
