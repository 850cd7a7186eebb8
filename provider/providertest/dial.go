package providertest

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
)

func dialPodReachesItsAddress(s suite) {
	dialer, ok := s.agent.Provider.(provider.ServiceDialer)
	if !ok {
		s.Skip("the provider is no ServiceDialer")
	}
	pod := s.ready(s.server())
	ctx, cancel := context.WithTimeout(s.Context(), waitTimeout)
	defer cancel()
	port := s.listenAtAddress(ctx, pod)

	var conn io.ReadWriteCloser
	var err error
	_ = wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) {
		conn, err = dialer.DialPod(ctx, pod.Spec.UID, port)
		return err == nil, nil
	})
	if err != nil {
		s.Fatalf("DialPod must reach a port that is bound to the pod's address alone, got %v", err)
	}
	if _, ok := conn.(interface{ CloseWrite() error }); !ok {
		s.Errorf("a connection of DialPod must have a CloseWrite method, got a %T", conn)
	}
	_ = conn.Close()

	if _, err := dialer.DialPod(ctx, "unknown", port); !errors.Is(err, provider.ErrNotFound) {
		s.Errorf("DialPod to an unknown pod must be ErrNotFound, got %v", err)
	}
	pod.Stop(0)
	pod.AwaitFinished()
	if _, err := dialer.DialPod(s.Context(), pod.Spec.UID, port); !errors.Is(err, provider.ErrNotRunning) {
		s.Errorf("DialPod to a stopped pod, whose address may be another's, must be ErrNotRunning, got %v", err)
	}
}

// listenAtAddress returns a port that is open, or soon will be, at the pod's address and no other.
func (s suite) listenAtAddress(ctx context.Context, pod *Pod) int32 {
	addresses := slices.Concat(pod.Status.PodIPs, pod.Status.UnroutedIPs)
	if len(addresses) == 0 {
		s.Skip("the pod has no address")
	}
	if slices.Contains(s.agent.Host.NodeIPs(), addresses[0]) {
		listener, err := net.Listen("tcp", net.JoinHostPort(addresses[0], "0"))
		if err != nil {
			s.Fatal(err)
		}
		s.Cleanup(func() { _ = listener.Close() })
		return int32(listener.Addr().(*net.TCPAddr).Port)
	}
	executor, ok := s.agent.Provider.(provider.Executor)
	if !ok || executor.Exec(ctx, pod.Ref("main"), []string{"sh", "-c", "command -v httpd"}, provider.Streams{}) != nil {
		s.Skip("the pod cannot be made to listen: that takes Exec, and BusyBox's httpd")
	}
	const port = 8080
	command := []string{"httpd", "-f", "-p", net.JoinHostPort(addresses[0], strconv.Itoa(port))}
	ref := pod.Ref("main")
	go func() { _ = executor.Exec(ctx, ref, command, provider.Streams{}) }() // It ends with the pod.
	return port
}
