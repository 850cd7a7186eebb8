package podspec

import (
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider"
)

// Refusals gathers the fields of a pod that cannot be honoured, so that its
// author hears of all of them at once. The zero value has none.
type Refusals struct {
	messages []string
	// everywhere is set once a refusal holds on every node of the provider.
	everywhere bool
}

// Add refuses the field when refused is true, as any node of the provider would.
func (r *Refusals) Add(refused bool, path *field.Path, why string) {
	r.AddNodeLocal(refused, path, why)
	r.everywhere = r.everywhere || refused
}

// AddNodeLocal is Add for a refusal that depends on this node's settings or host.
func (r *Refusals) AddNodeLocal(refused bool, path *field.Path, why string) {
	if refused {
		r.messages = append(r.messages, fmt.Sprintf("%s: %s", path, why))
	}
}

// Merge takes in another check's *provider.Rejection, if err is one.
func (r *Refusals) Merge(err error) {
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
