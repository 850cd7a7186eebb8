package inputs

import (
	"context"
	"fmt"

	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// RuntimeHandler implements provider.RuntimeClassReader. It keeps no watch, as a class is read once for each sandbox.
func (p *podInputs) RuntimeHandler(ctx context.Context, class string) (string, error) {
	switch {
	case p.released():
		return "", errReleased
	case p.resolver.offline:
		return "", fmt.Errorf("%w RuntimeClass %s with no API server", provider.ErrUnread, class)
	}
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	// One call is not worth the memory of another typed client.
	var found nodev1.RuntimeClass
	err := p.resolver.opts.Client.CoreV1().RESTClient().Get().
		AbsPath("/apis", nodev1.SchemeGroupVersion.String()).Resource("runtimeclasses").Name(class).Do(ctx).Into(&found)
	switch {
	case apierrors.IsNotFound(err):
		return "", apierrors.NewNotFound(nodev1.Resource("runtimeclass"), class)
	case err != nil:
		return "", fmt.Errorf("%w RuntimeClass %s: %w", provider.ErrUnread, class, err)
	}
	return found.Handler, nil
}
