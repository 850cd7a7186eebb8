package inputs

import (
	"context"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// PullSecrets implements provider.Inputs.
func (p *podInputs) PullSecrets(ctx context.Context) []*v1.Secret {
	pod := p.pod.Load()
	var secrets []*v1.Secret
	var missing []string
	for _, ref := range pod.Spec.ImagePullSecrets {
		if ref.Name == "" { // the API server lets these through
			continue
		}
		found, err := p.resolver.sources.readFresh(ctx, p, source{secretKind, pod.Namespace, ref.Name})
		if err != nil || !found.exists {
			missing = append(missing, ref.Name)
			continue
		}
		secrets = append(secrets, found.secret(pod.Namespace, ref.Name))
	}
	if len(missing) > 0 && ctx.Err() == nil && !p.released() {
		p.resolver.opts.Event(provider.Event{
			Pod: pod, Warning: true, Reason: "FailedToRetrieveImagePullSecret",
			Message: fmt.Sprintf("Unable to retrieve some image pull secrets (%s); attempting to pull the image may not succeed.", strings.Join(missing, ", ")),
		})
	}
	return secrets
}
