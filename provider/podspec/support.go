package podspec

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// Support says which fields of a pod's spec a provider honours. Its Check refuses
// all others, including those that a later Kubernetes release adds to the API types.
// A Support never changes, and is safe for concurrent use. The zero value is Supports().
type Support struct {
	// column picks a built-in provider's cell from a row. It is nil for other providers.
	column func(*row) cell
	// layer is the highest one whose fields are accepted without being named.
	layer layer
	// named holds the paths of the other fields that are accepted.
	named map[string]bool
}

// Supports returns the Support of a provider that honours the given fields.
//
// A field is named as in a pod's JSON, below spec and without indexes: "hostNetwork",
// "containers.env", "volumes.emptyDir". A name that begins with "containers." holds for
// init and ephemeral containers too, if "initContainers" or "ephemeralContainers" is named.
// A name covers the fields around it and inside it, except those inside that the container
// provider refuses too, such as "volumes.emptyDir.mode". Those need their own names, as do
// "volumes.csi", "volumes.image" and "containers.env.valueFrom.fileKeyRef".
//
// Some fields need no name: those that the control plane or the agent acts on, such as
// affinity and activeDeadlineSeconds, and those that every pod has. These are restartPolicy,
// terminationGracePeriodSeconds, and a container's name, image, imagePullPolicy, requests and
// container ports. Nor is a field refused for a default value, such as privileged: false.
//
// Unless a pod has automountServiceAccountToken: false, the API server gives it a token,
// which needs "volumes.projected" and "containers.volumeMounts".
//
// Supports panics if a name is not that of a field. Call it once, and keep the result.
func Supports(fields ...string) Support { return Support{}.With(fields...) }

// Supervised returns the Support of the supervisor with a runtime that can only start and stop
// containers. To that of [Supports] it adds init, sidecar and ephemeral containers, commands,
// variables, restart rules, stop signals, and the probes and hooks that run no command.
func Supervised() Support { return Support{layer: bySupervisor} }

// ContainerProvider returns the Support of vkubelet's container provider. Like the four below,
// it passes the fields that depend on a value, a setting or the host, which the provider checks itself.
func ContainerProvider() Support { return Support{column: func(r *row) cell { return r.container }} }

// ProcessProvider returns the Support of vkubelet's process provider.
func ProcessProvider() Support { return Support{column: func(r *row) cell { return r.process }} }

// ClusterProvider returns the Support of vkubelet's cluster provider.
func ClusterProvider() Support { return Support{column: func(r *row) cell { return r.cluster }} }

// PluginProvider returns the Support of vkubelet's plugin provider.
func PluginProvider() Support { return Support{column: func(r *row) cell { return r.plugin }} }

// SlurmProvider returns the Support of vkubelet's slurm provider.
func SlurmProvider() Support { return Support{column: func(r *row) cell { return r.slurm }} }

// CheckInputs refuses the sources of variables and files that the agent cannot resolve for any
// provider. It skips ephemeral containers, so that adding one cannot fail a running pod.
func CheckInputs(pod *v1.Pod) error {
	return Support{column: func(r *row) cell {
		switch {
		case r.layer == byNothing:
			return r.container
		case r.fields == "ephemeralContainers":
			return cell{outcome: notApplied}
		}
		return cell{outcome: passedOn}
	}}.Check(pod)
}

// With returns a Support that also has the given fields, which are named as for [Supports].
func (s Support) With(fields ...string) Support {
	named := map[string]bool{}
	maps.Copy(named, s.named)
	for _, path := range fields {
		if path == "" || !podSchema().mark(path, named) {
			panic(fmt.Sprintf("podspec: a pod's spec has no field %q", path))
		}
	}
	s.named = named
	return s
}

// mark adds the field at path to named, with those around and inside it. It reports whether there is such a field.
func (f *specField) mark(path string, named map[string]bool) (found bool) {
	if f.path == path {
		f.markAll(path, named)
		return true
	}
	for _, inner := range f.inside {
		found = inner.mark(path, named) || found
	}
	if found && strings.HasPrefix(path, f.path+".") {
		named[f.path] = true
	}
	return found
}

func (f *specField) markAll(path string, named map[string]bool) {
	named[f.path] = true
	for _, inner := range f.inside {
		// The fields of an init container have paths under "containers", which naming "initContainers" does not cover.
		if strings.HasPrefix(inner.path, path) && (inner.row == nil || inner.row == f.row || inner.row.container.outcome != refused && inner.row.layer != byOwnName) {
			inner.markAll(path, named)
		}
	}
}

// Check returns nil, or wraps a *provider.Rejection that names each field which the pod
// sets and the provider does not honour. It can serve as a provider's Check method.
func (s Support) Check(pod *v1.Pod) error {
	refusals := s.Refusals(pod)
	return refusals.Err()
}

// Refusals is Check for a provider that goes on to add refusals of its own.
func (s Support) Refusals(pod *v1.Pod) Refusals {
	w := specWalk{support: s, steps: make([]step, 0, 8)}
	w.visitInside(podSchema(), reflect.ValueOf(&pod.Spec).Elem())
	return w.refusals
}

// EphemeralRefusals is Refusals for the ephemeral container with this index alone, which joins an admitted pod.
func (s Support) EphemeralRefusals(pod *v1.Pod, index int) Refusals {
	all := make([]v1.EphemeralContainer, index+1)
	all[index] = pod.Spec.EphemeralContainers[index]
	return s.Refusals(&v1.Pod{Spec: v1.PodSpec{EphemeralContainers: all}})
}

func (s Support) cellOf(f *specField) cell {
	switch {
	case f.row == nil:
		return no("this release of vkubelet does not know the field")
	case s.named[f.path], s.column == nil && f.row.layer <= s.layer:
		return cell{outcome: honoured}
	case s.column != nil:
		return s.column(f.row)
	case f.path == "volumes.projected":
		// Most pods have one that their authors never wrote.
		return no("this provider does not support it; if it holds the service-account token, give the pod automountServiceAccountToken: false")
	}
	return no("this provider does not support it")
}

// specWalk visits the fields that one pod sets.
type specWalk struct {
	support  Support
	refusals Refusals
	// steps lead to the current field. They are made into a path only for a refusal, as most pods have none.
	steps []step
}

// step is a field's name, or else an index.
type step struct {
	name  string
	index int
}

func (w *specWalk) visitInside(parent *specField, value reflect.Value) {
	// The decoder drops a member of a union that only a newer API server knows.
	if parent.isUnion && !slices.ContainsFunc(parent.inside, func(f *specField) bool { return isMember(value.Field(f.index)) }) {
		w.refuse("it is of a kind that this release of vkubelet does not know")
	}
	for _, f := range parent.inside {
		switch value := value.Field(f.index); {
		case f.name == "":
			w.visitInside(f, value)
		case f.isSet(value):
			w.steps = append(w.steps, step{name: f.name})
			w.visit(f, value)
			w.steps = w.steps[:len(w.steps)-1]
		}
	}
}

// isMember reports whether a field is the member of a union that is set, and not a name or a mode beside it.
func isMember(value reflect.Value) bool {
	return value.Kind() == reflect.Pointer && value.Elem().Kind() == reflect.Struct
}

func (w *specWalk) visit(f *specField, value reflect.Value) {
	switch c := w.support.cellOf(f); {
	case c.outcome == refused:
		w.refuse(c.note)
	case c.outcome == notApplied, len(f.inside) == 0:
	case value.Kind() == reflect.Slice:
		for i := range value.Len() {
			w.steps = append(w.steps, step{index: i})
			w.visitInside(f, value.Index(i))
			w.steps = w.steps[:len(w.steps)-1]
		}
	default:
		w.visitInside(f, reflect.Indirect(value))
	}
}

func (w *specWalk) refuse(reason string) {
	path := field.NewPath("spec")
	for _, s := range w.steps {
		if s.name != "" {
			path = path.Child(s.name)
		} else {
			path = path.Index(s.index)
		}
	}
	w.refusals.Add(true, path, reason)
}
