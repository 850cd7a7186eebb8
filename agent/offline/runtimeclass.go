package offline

import (
	"context"

	"github.com/vkubelet/vkubelet/provider"
)

// RuntimeHandler implements provider.RuntimeClassReader. The provider records the answer itself, for static pods too.
func (in recordedInputs) RuntimeHandler(ctx context.Context, class string) (string, error) {
	return provider.RuntimeHandler(ctx, in.Inputs, class)
}
