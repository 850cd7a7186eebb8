package container

import (
	"context"
	"os/signal"
	"syscall"
)

// Pause is the first process of a shared PID namespace. It returns when asked to end.
func Pause() {
	// The kernel then reaps the orphans that this process inherits.
	signal.Ignore(syscall.SIGCHLD)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	<-ctx.Done()
}
