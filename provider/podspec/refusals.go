package podspec

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider"
)

// Refusals gathers the fields of a pod that cannot be honoured, so that one
// message can name them all. The zero value has none.
type Refusals struct{ list []refusal }

type refusal struct {
	message string
	// nodeLocal is set if another node of the same provider might accept the field.
	nodeLocal bool
	// admissionOnly is set if the refusal does not apply to a pod that has been admitted.
	admissionOnly bool
}

// Add refuses the field when refused is true, as any node of the provider would.
func (r *Refusals) Add(refused bool, path *field.Path, why string) {
	if refused {
		// Ephemeral containers are added after admission, which never sees them.
		ephemeral := strings.HasPrefix(path.String(), "spec.ephemeralContainers")
		r.list = append(r.list, refusal{message: fmt.Sprintf("%s: %s", path, why), admissionOnly: !ephemeral})
	}
}

// AddNodeLocal is Add for a refusal that depends on this node's settings or host.
func (r *Refusals) AddNodeLocal(refused bool, path *field.Path, why string) {
	if refused {
		r.list = append(r.list, refusal{message: fmt.Sprintf("%s: %s", path, why), nodeLocal: true})
	}
}

// Join is Err with the result of another check. If nothing else was refused, it returns
// that result as it is, so that a rejection keeps a reason of its own.
func (r *Refusals) Join(other error) error {
	if len(r.list) == 0 {
		return other
	}
	if gathered, ok := errors.AsType[*refusedError](other); ok {
		r.list = append(r.list, gathered.list...)
	} else if rejection, ok := errors.AsType[*provider.Rejection](other); ok {
		r.list = append(r.list, refusal{message: rejection.Message, nodeLocal: rejection.Local})
	}
	return r.Err()
}

// Err wraps a *provider.Rejection, or is nil when nothing was refused.
func (r *Refusals) Err() error {
	if len(r.list) == 0 {
		return nil
	}
	rejection := &provider.Rejection{Reason: provider.ReasonUnsupportedField, Local: true}
	var messages []string
	for _, one := range r.list {
		messages = append(messages, one.message)
		rejection.Local = rejection.Local && one.nodeLocal
	}
	rejection.Message = strings.Join(messages, "; ")
	return &refusedError{rejection, r.list}
}

// refusedError keeps the refusals that a rejection was made from.
type refusedError struct {
	*provider.Rejection
	list []refusal
}

func (e *refusedError) Unwrap() error { return e.Rejection }

// AfterAdmission returns the part of a check's result that applies to a pod which has been
// admitted: the refusals of this node's settings and host, and those of ephemeral containers.
// The rest are of fields that an earlier release accepted, and must not stop the pod's restarts.
func AfterAdmission(err error) error {
	gathered, ok := errors.AsType[*refusedError](err)
	if !ok {
		return err
	}
	rest := Refusals{slices.DeleteFunc(slices.Clone(gathered.list), func(one refusal) bool { return one.admissionOnly })}
	return rest.Err()
}
