package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
	"github.com/vkubelet/vkubelet/provider/tunnel/portforward"
)

// streamTarget returns a copy of the pod's lifecycle, and the connection to reach it over.
func (c *cluster) streamTarget(uid types.UID) (podLifecycle, *connection, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.conn == nil:
		return podLifecycle{}, nil, c.unreachableLocked()
	case c.pods[uid] == nil:
		return podLifecycle{}, nil, provider.ErrNotFound
	}
	return c.pods[uid].podLifecycle, c.conn, nil
}

func (c *cluster) podRequest(remote *v1.Pod, subresource string) *rest.Request {
	return c.client.Core.RESTClient().Get().Namespace(remote.Namespace).Resource("pods").Name(remote.Name).SubResource(subresource)
}

// Logs implements provider.LogReader.
func (c *cluster) Logs(ctx context.Context, container provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	pod, conn, err := c.streamTarget(container.Pod)
	if err != nil {
		return err
	}
	status := containerStatus(pod.remote, container.Name)
	switch hasPrevious := status.LastTerminationState.Terminated != nil; {
	case opts.Previous && !hasPrevious, pod.ended() && pod.remote == nil:
		return provider.ErrNotFound
	case status.State.Running == nil && status.State.Terminated == nil && !hasPrevious:
		return provider.ErrNotStarted
	}
	options := &v1.PodLogOptions{Container: container.Name, Previous: opts.Previous, Follow: opts.Follow, Timestamps: opts.Timestamps, TailLines: opts.TailLines}
	if !opts.Since.IsZero() {
		options.SinceTime = &metav1.Time{Time: opts.Since}
	}
	if opts.LimitBytes > 0 {
		options.LimitBytes = &opts.LimitBytes
	}
	switch opts.Stream {
	case provider.Stdout:
		options.Stream = new(v1.LogStreamStdout)
	case provider.Stderr:
		options.Stream = new(v1.LogStreamStderr)
	}

	ctx, cancel := remoteapi.Bind(ctx, conn.ctx, 0)
	defer cancel()
	log, err := c.podRequest(pod.remote, "log").VersionedParams(options, scheme.ParameterCodec).Stream(ctx)
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("%w: %w", provider.ErrNotFound, err)
	} else if err != nil {
		return fmt.Errorf("read the remote pod's log: %w", err)
	}
	defer log.Close()
	_, err = io.Copy(w, log)
	return err
}

// Exec implements provider.Executor. It always asks for stdout, because the API server wants at least one stream.
func (c *cluster) Exec(ctx context.Context, container provider.ContainerRef, command []string, streams provider.Streams) error {
	return c.stream(ctx, container, "exec", streams, &v1.PodExecOptions{
		Container: container.Name, Command: command, Stdin: streams.Stdin != nil, Stdout: true, Stderr: streams.Stderr != nil && !streams.TTY, TTY: streams.TTY,
	})
}

// Attach implements provider.Attacher.
func (c *cluster) Attach(ctx context.Context, container provider.ContainerRef, streams provider.Streams) error {
	return c.stream(ctx, container, "attach", streams, &v1.PodAttachOptions{
		Container: container.Name, Stdin: streams.Stdin != nil, Stdout: true, Stderr: streams.Stderr != nil && !streams.TTY, TTY: streams.TTY,
	})
}

// sizeQueue passes on a terminal's sizes until the stream ends.
type sizeQueue struct {
	sizes <-chan provider.TerminalSize
	done  <-chan struct{}
}

func (q sizeQueue) Next() *remotecommand.TerminalSize {
	select {
	case size, open := <-q.sizes:
		if open {
			return &remotecommand.TerminalSize{Width: size.Width, Height: size.Height}
		}
	case <-q.done:
	}
	return nil
}

func (c *cluster) stream(ctx context.Context, container provider.ContainerRef, subresource string, streams provider.Streams, params runtime.Object) error {
	pod, conn, err := c.streamTarget(container.Pod)
	if err != nil {
		return err
	}
	if pod.ended() || containerStatus(pod.remote, container.Name).State.Running == nil {
		return provider.ErrNotRunning
	}
	url := c.podRequest(pod.remote, subresource).VersionedParams(params, scheme.ParameterCodec).URL()
	overWebSocket, err := remotecommand.NewWebSocketExecutor(c.client.Config, http.MethodGet, url.String())
	if err != nil {
		return err
	}
	overSPDY, err := remotecommand.NewSPDYExecutor(c.client.Config, http.MethodPost, url)
	if err != nil {
		return err
	}
	executor, err := remotecommand.NewFallbackExecutor(overWebSocket, overSPDY, portforward.NeedsSPDY)
	if err != nil {
		return err
	}

	ctx, cancel := remoteapi.Bind(ctx, conn.ctx, 0)
	defer cancel()
	options := remotecommand.StreamOptions{Stdin: streams.Stdin, Stdout: cmp.Or(streams.Stdout, io.Discard), Tty: streams.TTY}
	if !streams.TTY {
		options.Stderr = streams.Stderr
	} else if streams.Resize != nil {
		options.TerminalSizeQueue = sizeQueue{streams.Resize, ctx.Done()}
	}
	err = executor.StreamWithContext(ctx, options)
	if exit, exited := errors.AsType[exec.CodeExitError](err); exited {
		return &provider.ExitError{Code: exit.Code}
	} else if err != nil {
		// The query holds the command's arguments.
		return fmt.Errorf("%s in the remote pod: %s", subresource, strings.ReplaceAll(cmp.Or(context.Cause(ctx), err).Error(), "?"+url.RawQuery, ""))
	}
	return nil
}

// Dial implements provider.Dialer. A refused connection shows only in the first Read.
func (c *cluster) Dial(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	pod, conn, err := c.streamTarget(uid)
	if err != nil {
		return nil, err
	}
	if pod.remote == nil || pod.ended() {
		return nil, provider.ErrNotRunning
	}
	ctx, cancel := remoteapi.Bind(ctx, conn.ctx, 0)
	forwarded, err := portforward.Dial(ctx, c.client.Config, c.podRequest(pod.remote, "portforward").URL(), port)
	if err != nil {
		cancel()
		return nil, fmt.Errorf("forward to port %d of the remote pod: %w", port, err)
	}
	return forwardedPort{forwarded, cancel}, nil
}

// forwardedPort releases its context when it is closed, which ends the connection.
type forwardedPort struct {
	*portforward.Conn
	cancel func()
}

func (f forwardedPort) Close() error {
	f.cancel()
	return nil
}
