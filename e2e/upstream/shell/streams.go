package shell

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/creack/pty"
	dto "github.com/prometheus/client_model/go"
	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/node/api"
	v1 "k8s.io/api/core/v1"
	utilexec "k8s.io/client-go/util/exec"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// GetContainerLogs has no times, and so shows the options that it cannot apply in a first line.
func (p *Provider) GetContainerLogs(ctx context.Context, namespace, name, container string, opts api.ContainerLogOpts) (io.ReadCloser, error) {
	base := p.path(namespace, name, container)
	file, err := os.Open(base + ".log")
	if err != nil || opts.Previous {
		return nil, errdefs.NotFound("no such log")
	}
	text, err := io.ReadAll(file)
	lines := slices.Collect(strings.Lines(string(text)))
	if opts.Tail > 0 {
		lines = lines[max(len(lines)-opts.Tail, 0):]
	}
	if opts.Timestamps || opts.SinceSeconds > 0 {
		lines = slices.Insert(lines, 0, fmt.Sprintf("timestamps=%t sinceSeconds=%d\n", opts.Timestamps, opts.SinceSeconds))
	}
	logs, w := io.Pipe()
	go func() {
		defer file.Close()
		_, err := io.WriteString(w, strings.Join(lines, ""))
		if err == nil && opts.Follow {
			err = follow(ctx, base, file, w)
		}
		w.CloseWithError(err)
	}()
	return logs, err
}

// follow copies the rest of a container's log until the container ends.
func follow(ctx context.Context, base string, file *os.File, w io.Writer) error {
	for ; ctx.Err() == nil; time.Sleep(tick) {
		_, ended := number(base + ".exit")
		if _, err := io.Copy(w, file); err != nil || ended {
			return err
		}
	}
	return nil
}

// AttachToContainer implements nodeutil.Provider.
func (p *Provider) AttachToContainer(ctx context.Context, namespace, name, container string, attach api.AttachIO) error {
	base := p.path(namespace, name, container)
	file, err := os.Open(base + ".log")
	if err != nil {
		return err
	}
	defer file.Close()
	input, err := os.OpenFile(base+".in", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer input.Close()
	if attach.Stdin() != nil {
		go func() { _, _ = io.Copy(input, attach.Stdin()) }()
	}
	return follow(ctx, base, file, attach.Stdout())
}

// RunInContainer implements nodeutil.Provider.
func (p *Provider) RunInContainer(ctx context.Context, namespace, name, container string, command []string, attach api.AttachIO) error {
	pod, err := p.GetPod(ctx, namespace, name)
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Dir = p.path(namespace, name, "")
	cmd.Env = environ(pod.Spec.Containers[slices.IndexFunc(pod.Spec.Containers, func(c v1.Container) bool { return c.Name == container })])
	if attach.TTY() {
		err = runOnTerminal(ctx, cmd, attach)
	} else {
		cmd.Stdin, cmd.Stdout, cmd.Stderr = attach.Stdin(), attach.Stdout(), attach.Stderr()
		err = cmd.Run()
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return utilexec.CodeExitError{Err: err, Code: exit.ExitCode()}
	}
	return err
}

func runOnTerminal(ctx context.Context, cmd *exec.Cmd, attach api.AttachIO) error {
	terminal, err := pty.Start(cmd)
	if err != nil {
		return err
	}
	defer terminal.Close()
	go func() { _, _ = io.Copy(terminal, attach.Stdin()) }()
	go func() {
		for {
			select {
			case size := <-attach.Resize():
				_ = pty.Setsize(terminal, &pty.Winsize{Rows: size.Height, Cols: size.Width})
			case <-ctx.Done():
				return
			}
		}
	}()
	_, _ = io.Copy(attach.Stdout(), terminal) // It ends with an error, as the command does.
	return cmd.Wait()
}

// PortForward connects to the host's loopback address, which pods share.
func (p *Provider) PortForward(_ context.Context, _, _ string, port int32, stream io.ReadWriteCloser) error {
	conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		return err
	}
	defer conn.Close()
	go func() {
		_, _ = io.Copy(conn, stream)
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(stream, conn)
	return err
}

// GetStatsSummary says that each container uses 1000 bytes.
func (p *Provider) GetStatsSummary(context.Context) (*stats.Summary, error) {
	summary := &stats.Summary{}
	for _, pod := range p.loadAll() {
		usage := stats.PodStats{PodRef: stats.PodReference{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}}
		for _, c := range pod.Spec.Containers {
			usage.Containers = append(usage.Containers, stats.ContainerStats{Name: c.Name, Memory: &stats.MemoryStats{WorkingSetBytes: new(uint64(1000))}})
		}
		summary.Pods = append(summary.Pods, usage)
	}
	return summary, nil
}

// GetMetricsResource says that each pod has used 42 seconds, unless the provider is polled.
func (p *Provider) GetMetricsResource(context.Context) ([]*dto.MetricFamily, error) {
	if p.config.Polled {
		return nil, nil
	}
	family := &dto.MetricFamily{Name: new("pod_cpu_usage_seconds_total"), Type: dto.MetricType_COUNTER.Enum()}
	for _, pod := range p.loadAll() {
		family.Metric = append(family.Metric, &dto.Metric{
			Label:   []*dto.LabelPair{{Name: new("namespace"), Value: &pod.Namespace}, {Name: new("pod"), Value: &pod.Name}},
			Counter: &dto.Counter{Value: new(42.0)},
		})
	}
	return []*dto.MetricFamily{family}, nil
}
