package provider

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// Resetter is a provider that keeps things on the host beyond its pods and its
// state directory.
type Resetter interface {
	// Reset removes them, for the reset command. It is called once no pod is left and
	// Run has returned, and is idempotent.
	Reset(ctx context.Context) error
}

// ResetPreparer is a Resetter some of whose pods need others in order to end cleanly.
type ResetPreparer interface {
	// PrepareReset ends those pods, or gives up on that, in a bounded time. It is called while
	// Run runs, before the reset command stops any pod.
	PrepareReset(ctx context.Context)
}

// DeviceExpecter is a provider with device plugins, whose pods must wait for them even if its state directory is new.
type DeviceExpecter interface {
	// ExpectDevices is given the capacities of the Node's last [NodeInfo.DeviceResources], before any pod of the cluster's.
	ExpectDevices(capacities v1.ResourceList)
}

// EphemeralChecker is a provider that does not run every ephemeral container.
type EphemeralChecker interface {
	// CheckEphemeral is Check for the one with this index, which joins an admitted pod.
	CheckEphemeral(pod *v1.Pod, index int) error
}

// The interfaces below are optional too: the kubelet API answers 501 on the
// routes of one that a provider lacks. Their calls may overlap with any other,
// and last until the stream or ctx ends.

// LogReader serves `kubectl logs`.
type LogReader interface {
	// Logs writes the container's output to w. It returns ErrNotStarted,
	// ErrNotFound or ErrLogRemoved before it writes anything.
	Logs(ctx context.Context, container ContainerRef, opts LogOptions, w io.Writer) error
}

// Executor serves `kubectl exec` and `kubectl cp`.
type Executor interface {
	// Exec runs a command in the container. A non-zero exit is an *ExitError.
	// Errors are logged, so they may name the program but none of its arguments.
	Exec(ctx context.Context, container ContainerRef, command []string, streams Streams) error
}

// Attacher serves `kubectl attach`.
type Attacher interface {
	// Attach joins streams to the container's main process until that ends.
	Attach(ctx context.Context, container ContainerRef, streams Streams) error
}

// StreamSupport is an Executor and an Attacher whose backend may lack either feature. The
// kubelet API then answers 501, as it does for a provider that lacks the method.
type StreamSupport interface {
	CanExec() bool
	CanAttach() bool
}

// Dialer serves `kubectl port-forward`.
type Dialer interface {
	// Dial connects to a TCP port on the pod's loopback address. A connection that
	// can be half closed has a CloseWrite method.
	Dial(ctx context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error)
}

// StatsReader serves /stats/summary and /metrics/resource.
type StatsReader interface {
	// Stats measures the node and its running pods. The caller owns the result.
	Stats(ctx context.Context) (*stats.Summary, error)
}

// ResourceMetricsReader serves /metrics/resource, in place of what Stats would give.
type ResourceMetricsReader interface {
	// ResourceMetrics returns Prometheus' text format. With nothing, Stats is used after all.
	ResourceMetrics(ctx context.Context) ([]byte, error)
}

// Suspender is for a [Capabilities.HostLocal] provider, whose pods go down with this host.
type Suspender interface {
	// Suspend stops every container, gracefully until by, and starts no more. It
	// needs the agent's calls to go on, and returns once nothing runs. The next
	// agent starts again what the restart policies allow; a pod that cannot come
	// back fails with ReasonShutdown.
	Suspend(ctx context.Context, by time.Time) error
}

// ReasonShutdown is Status.Reason for a pod that the host's shutdown ended.
const ReasonShutdown = "Terminated"

var (
	// ErrNotFound says that the provider holds no such pod, container or earlier run.
	ErrNotFound = errors.New("not found")
	// ErrLogRemoved says that the log of an ended run was deleted to free disk space.
	ErrLogRemoved = errors.New("the log was removed to free disk space on the node")
	// ErrNotStarted says that the container has yet to run for the first time.
	ErrNotStarted = errors.New("container has not started")
	// ErrNotRunning says that the container has no process at the moment.
	ErrNotRunning = errors.New("container is not running")
	// ErrExecNotBegun says that an exec was abandoned before its command could begin,
	// so the delay was not the container's fault.
	ErrExecNotBegun = errors.New("the command had not begun")
)

// ContainerRef names a container of a pod.
type ContainerRef struct {
	Pod  types.UID
	Name string
}

// LogOptions selects the lines that Logs writes.
type LogOptions struct {
	// Previous asks for the run that the status shows as the last terminated one.
	Previous bool
	// Follow goes on until the run ends.
	Follow     bool
	Timestamps bool
	// Since drops older lines; the zero time keeps all.
	Since time.Time
	// SinceSeconds, unless zero, is the age that the client gave for Since.
	SinceSeconds int64
	// TailLines keeps the last lines only; nil keeps all, and zero none.
	TailLines *int64
	// LimitBytes ends the output early; zero means no limit.
	LimitBytes int64
	// Stream keeps one stream only; empty keeps both.
	Stream LogStream
}

// LogStream is one of a container's two outputs.
type LogStream string

// The streams, spelt as in the CRI log format.
const (
	Stdout LogStream = "stdout"
	Stderr LogStream = "stderr"
)

// Streams is the client's end of an exec or an attach. Any of them may be nil.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// TTY asks for a terminal, whose output all goes to Stdout.
	TTY    bool
	Resize <-chan TerminalSize
}

// TerminalSize is in characters.
type TerminalSize struct {
	Width, Height uint16
}

// ExitError is a command's non-zero exit.
type ExitError struct {
	Code int
}

func (e *ExitError) Error() string {
	return fmt.Sprintf("command terminated with exit code %d", e.Code)
}
