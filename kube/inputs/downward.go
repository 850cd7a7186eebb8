package inputs

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/kube"
)

// downwardAPI resolves a pod's references to its own fields and resources.
type downwardAPI struct {
	pod    *v1.Pod
	node   func() *v1.Node
	podIPs []string
}

func (d downwardAPI) file(item v1.DownwardAPIVolumeFile) (string, error) {
	switch {
	case item.FieldRef != nil:
		return d.field(item.FieldRef.FieldPath)
	case item.ResourceFieldRef != nil:
		return d.resource(item.ResourceFieldRef, nil)
	}
	return "", fmt.Errorf("downward API file %q has no supported source", item.Path)
}

// fileValues lists what the downward API files of all the pod's volumes hold.
func (d downwardAPI) fileValues() []string {
	var values []string
	for i := range d.pod.Spec.Volumes {
		projected := asProjected(&d.pod.Spec.Volumes[i])
		if projected == nil {
			continue
		}
		for _, part := range projected.Sources {
			if part.DownwardAPI == nil {
				continue
			}
			for _, item := range part.DownwardAPI.Items {
				value, _ := d.file(item) // Files reports the error.
				values = append(values, value)
			}
		}
	}
	return values
}

func (d downwardAPI) field(path string) (string, error) {
	switch path {
	case "metadata.name":
		return d.pod.Name, nil
	case "metadata.namespace":
		return d.pod.Namespace, nil
	case "metadata.uid":
		return string(d.pod.UID), nil
	case "metadata.labels":
		return formatMap(d.pod.Labels), nil
	case "metadata.annotations":
		return formatMap(d.pod.Annotations), nil
	case "spec.nodeName", "spec.host": // The API server still accepts the old name.
		return d.pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return d.pod.Spec.ServiceAccountName, nil
	case "status.podIP":
		if len(d.podIPs) == 0 {
			return "", nil
		}
		return d.podIPs[0], nil
	case "status.podIPs":
		return strings.Join(d.podIPs, ","), nil
	case "status.hostIP", "status.hostIPs":
		ips := kube.HostIPs(d.node())
		if len(ips) == 0 {
			return "", errors.New("host IP unknown: the node has no IP address")
		}
		if path == "status.hostIP" {
			return ips[0], nil
		}
		return strings.Join(ips, ","), nil
	}
	if subscripted, closed := strings.CutSuffix(path, "']"); closed {
		switch field, key, _ := strings.Cut(subscripted, "['"); field {
		case "metadata.labels":
			return d.pod.Labels[key], nil
		case "metadata.annotations":
			return d.pod.Annotations[key], nil
		}
	}
	return "", fmt.Errorf("unsupported fieldPath: %s", path)
}

func formatMap(m map[string]string) string {
	lines := make([]string, 0, len(m))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		lines = append(lines, key+"="+strconv.Quote(m[key]))
	}
	return strings.Join(lines, "\n")
}

// resource is a request or a limit in units of the divisor, rounded up. It is
// container's, unless the selector names another.
func (d downwardAPI) resource(selector *v1.ResourceFieldSelector, container *v1.Container) (string, error) {
	if selector.ContainerName != "" || container == nil {
		containers := slices.Concat(d.pod.Spec.Containers, d.pod.Spec.InitContainers)
		i := slices.IndexFunc(containers, func(c v1.Container) bool { return c.Name == selector.ContainerName })
		if i < 0 {
			return "", fmt.Errorf("container %s not found", selector.ContainerName)
		}
		container = &containers[i]
	}
	list, text, _ := strings.Cut(selector.Resource, ".")
	name := v1.ResourceName(text)
	standard := name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage
	hugePages := strings.HasPrefix(text, v1.ResourceHugePagesPrefix)

	var amount resource.Quantity
	switch {
	case list == "requests" && (standard || hugePages):
		amount = container.Resources.Requests[name]
	case list == "limits" && standard:
		amount = d.effectiveLimit(container, name)
	case list == "limits" && hugePages:
		amount = container.Resources.Limits[name]
	default:
		return "", fmt.Errorf("unsupported container resource : %s", selector.Resource)
	}

	divisor := selector.Divisor
	if divisor.Sign() <= 0 {
		divisor = *resource.NewQuantity(1, resource.DecimalSI)
	}
	value, unit := amount.Value(), divisor.Value()
	if name == v1.ResourceCPU {
		value, unit = amount.MilliValue(), divisor.MilliValue()
	}
	units := value / unit
	if value%unit > 0 {
		units++
	}
	return strconv.FormatInt(units, 10), nil
}

// effectiveLimit is the container's limit, else the pod's, else all that the node offers.
func (d downwardAPI) effectiveLimit(container *v1.Container, name v1.ResourceName) resource.Quantity {
	if limit := container.Resources.Limits[name]; !limit.IsZero() {
		return limit
	}
	if d.pod.Spec.Resources != nil {
		if limit := d.pod.Spec.Resources.Limits[name]; !limit.IsZero() {
			return limit
		}
	}
	return d.node().Status.Allocatable[name]
}
