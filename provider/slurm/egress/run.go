package egress

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

const (
	startTimeout = 30 * time.Second
	// A program that ends maxEarlyExits times, and has never lasted for steadyAfter, is given up.
	maxEarlyExits = 5
	steadyAfter   = 10 * time.Second
	// Each early exit in a row adds restartDelay to the wait for the next start.
	restartDelay = 100 * time.Millisecond

	maxOutput = 1024
)

// Run connects the network namespace of a process until ctx ends, and starts the program again
// if it dies. It calls ready once the pod has its address and its route. An error says that
// the program does not work on this host.
func (p Program) Run(ctx context.Context, pid int, log *slog.Logger, ready func()) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	errNoRoute := fmt.Errorf("%s did not set up the pod's network within %s", p.Name, startTimeout)
	go func() {
		if awaitRoute(ctx, pid) {
			ready()
		} else {
			cancel(errNoRoute)
		}
	}()
	hasWorked := false
	for earlyExits := 1; ; earlyExits++ {
		began := time.Now()
		err := p.runOnce(ctx, pid)
		if time.Since(began) > steadyAfter {
			hasWorked = true
			earlyExits = 0
		}
		select {
		case <-time.After(min(time.Duration(earlyExits)*restartDelay, steadyAfter)):
		case <-ctx.Done():
		}
		switch {
		case errors.Is(context.Cause(ctx), errNoRoute):
			return errNoRoute
		case ctx.Err() != nil:
			return nil
		case earlyExits == maxEarlyExits && !hasWorked:
			return err
		}
		log.Warn("the pod's network is down; starting its program again", "error", err)
	}
}

// runOnce returns how the program ended.
func (p Program) runOnce(ctx context.Context, pid int) error {
	args, err := p.args(pid)
	if err != nil {
		return err
	}
	var output lastWords
	cmd := exec.CommandContext(ctx, p.Path, args...)
	cmd.Env = []string{}
	cmd.Stderr = &output
	cmd.WaitDelay = time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	proc.DieWithParent(cmd.SysProcAttr)

	// The program inherits this thread's signal mask, and dies with the thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := withoutSIGTERM(cmd.Start); err != nil {
		return err
	}
	_ = cmd.Wait() // any exit is a failure, and the state describes it
	return fmt.Errorf("%s ended (%s): %s", p.Name, cmd.ProcessState, output)
}

// awaitRoute reports whether the namespace has got its default route, which both programs add last.
func awaitRoute(ctx context.Context, pid int) bool {
	return wait.PollUntilContextTimeout(ctx, 5*time.Millisecond, startTimeout, true, func(context.Context) (bool, error) {
		routes, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/route", pid))
		return strings.Contains(string(routes), interfaceName+"\t00000000\t"), nil
	}) == nil
}

// lastWords keeps the end of a program's output.
type lastWords []byte

func (w *lastWords) Write(p []byte) (int, error) {
	*w = append(*w, p...)
	*w = (*w)[max(len(*w)-maxOutput, 0):]
	return len(p), nil
}

func (w lastWords) String() string {
	var lines []string
	for line := range strings.Lines(string(w)) {
		// On a host with no syslog, pasta adds such a line to each of its own.
		if !strings.Contains(line, "bytes to syslog") {
			lines = append(lines, strings.TrimSpace(line))
		}
	}
	return strings.Join(lines, "; ")
}
