// Package podcheck helps a provider to name the fields of a pod that it cannot honour.
package podcheck

import (
	"errors"
	"fmt"
	"reflect"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider"
)

// Refusals gathers the fields of a pod that cannot be honoured, so that its
// author hears of all of them at once.
type Refusals struct {
	messages []string
	// everywhere is set once a refusal holds on every node of the provider.
	everywhere bool
}

// If refuses the field when refused is true, as any node of the provider would.
func (r *Refusals) If(refused bool, path *field.Path, why string) {
	r.IfHere(refused, path, why)
	r.everywhere = r.everywhere || refused
}

// IfHere is If for a refusal that depends on this node's settings or host.
func (r *Refusals) IfHere(refused bool, path *field.Path, why string) {
	if refused {
		r.messages = append(r.messages, fmt.Sprintf("%s: %s", path, why))
	}
}

// Add takes in another check's *provider.Rejection, if err is one.
func (r *Refusals) Add(err error) {
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok {
		r.messages = append(r.messages, rejection.Message)
		r.everywhere = r.everywhere || !rejection.Local
	}
}

// Err is a *provider.Rejection, or nil when nothing was refused.
func (r *Refusals) Err() error {
	if len(r.messages) == 0 {
		return nil
	}
	return &provider.Rejection{Reason: provider.ReasonUnsupportedField, Message: strings.Join(r.messages, "; "), Local: !r.everywhere}
}

// Container is one of a pod's, with the path of its field.
type Container struct {
	*v1.Container
	Path *field.Path
}

// Containers lists a pod's init, main and ephemeral containers, in that order.
func Containers(pod *v1.Pod) []Container {
	spec, path := &pod.Spec, field.NewPath("spec")
	all := make([]Container, 0, len(spec.InitContainers)+len(spec.Containers)+len(spec.EphemeralContainers))
	for i := range spec.InitContainers {
		all = append(all, Container{&spec.InitContainers[i], path.Child("initContainers").Index(i)})
	}
	for i := range spec.Containers {
		all = append(all, Container{&spec.Containers[i], path.Child("containers").Index(i)})
	}
	for i := range spec.EphemeralContainers {
		common := (*v1.Container)(&spec.EphemeralContainers[i].EphemeralContainerCommon)
		all = append(all, Container{common, path.Child("ephemeralContainers").Index(i)})
	}
	return all
}

// VolumeKind is the name of the field that gives a volume its source.
func VolumeKind(volume *v1.Volume) string {
	source := reflect.ValueOf(volume.VolumeSource)
	for declared, value := range source.Fields() {
		if !value.IsNil() {
			name, _, _ := strings.Cut(declared.Tag.Get("json"), ",")
			return name
		}
	}
	return "source"
}
