package provider

import (
	"context"
	"fmt"
)

// RuntimeClassReader is an [Inputs] that can read RuntimeClasses. The agent's are. A provider
// that uses it declares [Capabilities.RuntimeClasses].
type RuntimeClassReader interface {
	// RuntimeHandler returns the handler of the class. Its error wraps [ErrUnread] unless the class is
	// known not to exist. No Sync follows a change: retry. Nothing is kept for an outage, so record the answer.
	RuntimeHandler(ctx context.Context, class string) (string, error)
}

// RuntimeHandler asks inputs that are a [RuntimeClassReader]. With any others, the class is unread.
func RuntimeHandler(ctx context.Context, in Inputs, class string) (string, error) {
	if reader, ok := in.(RuntimeClassReader); ok {
		return reader.RuntimeHandler(ctx, class)
	}
	return "", fmt.Errorf("%w RuntimeClass %s with no API server", ErrUnread, class)
}
