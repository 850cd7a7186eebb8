package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

const (
	// Servers tell probes from users by these prefixes.
	probeAgent = "kube-probe/vkubelet"
	hookAgent  = "kube-lifecycle/vkubelet"

	outputLimit = 10 << 10

	// stallTolerance is how late a timer may be in an agent that has been running all along.
	stallTolerance = 100 * time.Millisecond
)

// Target is a running container.
type Target struct {
	Container *v1.Container
	// IP is the pod's address.
	IP string
	// Exec runs a command in the container; output may be nil. A non-zero exit is a *provider.ExitError.
	Exec func(ctx context.Context, command []string, output io.Writer) error
}

// unknownError says that the probe could not be made at all.
type unknownError struct{ error }

// probe makes one try, or two if the agent itself stood still while the first ran out of time.
func (t Target) probe(ctx context.Context, spec *v1.Probe) error {
	timeout := time.Duration(max(spec.TimeoutSeconds, 1)) * time.Second
	due := time.Now().Add(timeout)
	lateness := make(chan time.Duration, 1)
	alarm := time.AfterFunc(timeout, func() { lateness <- time.Since(due) })
	err := t.probeWithin(ctx, spec, timeout)
	if expired := !time.Now().Before(due); expired && err != nil && <-lateness > stallTolerance {
		err = t.probeWithin(ctx, spec, timeout)
	}
	alarm.Stop()
	if isResourceExhausted(err) {
		return &unknownError{err}
	}
	return err
}

// isResourceExhausted is true when the agent or the host lacks what it takes to open a connection.
func isResourceExhausted(err error) bool {
	cause, _ := errors.AsType[syscall.Errno](err)
	return slices.Contains([]syscall.Errno{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS}, cause)
}

func (t Target) probeWithin(ctx context.Context, spec *v1.Probe, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch {
	case spec.Exec != nil:
		return t.probeExec(ctx, spec.Exec.Command, timeout)
	case spec.HTTPGet != nil:
		return t.probeHTTP(ctx, spec.HTTPGet)
	case spec.TCPSocket != nil:
		return t.probeTCP(ctx, spec.TCPSocket)
	case spec.GRPC != nil:
		return t.probeGRPC(ctx, spec.GRPC, timeout)
	default:
		return &unknownError{errors.New("the probe has no handler that this node knows")}
	}
}

func (t Target) probeExec(ctx context.Context, command []string, timeout time.Duration) error {
	var output firstBytes
	err := t.Exec(ctx, t.expandLiterals(command), &output)
	_, exited := errors.AsType[*provider.ExitError](err)
	switch {
	case err == nil:
		return nil
	case exited:
		return errors.New(output.String())
	case errors.Is(err, provider.ErrExecNotBegun):
		return &unknownError{err}
	case ctx.Err() != nil:
		return fmt.Errorf("command timed out: %q timed out after %s", strings.Join(command, " "), timeout)
	default:
		return &unknownError{err}
	}
}

// expandLiterals resolves $(NAME) from the variables that the spec spells out,
// which is all that the kubelet does for a probe.
func (t Target) expandLiterals(command []string) []string {
	literals := map[string]string{}
	for _, variable := range t.Container.Env {
		literals[variable.Name] = variable.Value
	}
	expanded := make([]string, len(command))
	for i, word := range command {
		expanded[i] = podspec.Expand(word, func(name string) (string, bool) {
			value, ok := literals[name]
			return value, ok
		})
	}
	return expanded
}

func (t Target) probeTCP(ctx context.Context, action *v1.TCPSocketAction) error {
	address, err := t.address(action.Host, action.Port)
	if err != nil {
		return err
	}
	conn, err := dial(ctx, "tcp", address)
	if err != nil {
		return err
	}
	_ = conn.Close() // the probe has passed
	return nil
}

func (t Target) probeGRPC(ctx context.Context, action *v1.GRPCAction, timeout time.Duration) error {
	address := net.JoinHostPort(t.IP, strconv.Itoa(int(action.Port)))
	// gRPC keeps only the text of a failure to connect.
	var exhausted atomic.Pointer[error]
	dialer := func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := dial(ctx, "tcp", address)
		if isResourceExhausted(err) {
			exhausted.Store(&err)
		}
		return conn, err
	}
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithContextDialer(dialer),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithUserAgent(probeAgent), grpc.WithNoProxy())
	if err != nil {
		return &unknownError{err}
	}
	defer conn.Close()
	request := &grpc_health_v1.HealthCheckRequest{Service: ptr.Deref(action.Service, "")}
	reply, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, request)
	switch {
	case err != nil && exhausted.Load() != nil:
		return *exhausted.Load()
	case status.Code(err) == codes.DeadlineExceeded:
		return fmt.Errorf("timeout: health rpc did not complete within %s", timeout)
	case err != nil:
		return fmt.Errorf("error: health rpc probe failed: %w", err)
	case reply.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING:
		return fmt.Errorf("service unhealthy (responded with %q)", reply.GetStatus())
	default:
		return nil
	}
}

// RunHook runs a lifecycle hook until it is done or ctx ends.
func (t Target) RunHook(ctx context.Context, hook *v1.LifecycleHandler) error {
	switch {
	case hook.Exec != nil:
		return t.Exec(ctx, hook.Exec.Command, nil)
	case hook.HTTPGet != nil:
		return t.hookHTTP(ctx, hook.HTTPGet)
	case hook.Sleep != nil:
		select {
		case <-time.After(time.Duration(hook.Sleep.Seconds) * time.Second):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	default:
		return errors.New("a hook must be exec, httpGet or sleep")
	}
}

func (t Target) address(host string, port intstr.IntOrString) (string, error) {
	// An empty host would be dialled as the node itself.
	if host = cmp.Or(host, t.IP); host == "" {
		return "", &unknownError{errors.New("the pod has no address")}
	}
	number := port.IntValue()
	for _, declared := range t.Container.Ports {
		if port.Type == intstr.String && declared.Name == port.StrVal {
			number = int(declared.ContainerPort)
		}
	}
	if number <= 0 {
		return "", &unknownError{fmt.Errorf("container %s has no port named %q", t.Container.Name, port.String())}
	}
	return net.JoinHostPort(host, strconv.Itoa(number)), nil
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, address)
}

// firstBytes keeps the start of a command's two outputs.
type firstBytes struct {
	mu   sync.Mutex
	data []byte
}

func (f *firstBytes) Write(p []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.data = append(f.data, p[:min(len(p), outputLimit-len(f.data))]...)
	return len(p), nil
}

func (f *firstBytes) String() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return strings.ToValidUTF8(string(f.data), "\uFFFD")
}
