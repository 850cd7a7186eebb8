package exports

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const loopback = "127.0.0.1"

// echoExports are open to all. Each answers with who has asked for what.
type echoExports []*v1.Service

func (e echoExports) For(string) []*v1.Service { return e }

func (echoExports) Dial(_ context.Context, pod types.UID, service types.NamespacedName, port int32) (io.ReadWriteCloser, error) {
	near, far := net.Pipe()
	go func() {
		defer far.Close()
		_, _ = fmt.Fprintf(far, "%s to %s:%d", pod, service, port)
	}()
	return near, nil
}

type eventReasons struct {
	provider.Observer
	reasons chan string
}

func (e eventReasons) Event(event provider.Event) { e.reasons <- event.Reason }

func (e eventReasons) take() (reasons []string) {
	for len(e.reasons) > 0 {
		reasons = append(reasons, <-e.reasons)
	}
	return reasons
}

func testController(exported ...*v1.Service) (*Controller, eventReasons) {
	events := eventReasons{reasons: make(chan string, 10)}
	return New(Options{
		Exports: echoExports(exported), Domain: "home.test", Log: slog.New(slog.DiscardHandler), Observer: events, Wake: func(types.UID) {},
		Tolerations: func(*v1.Pod) []v1.Toleration { return nil },
	}), events
}

// remotePod is scheduled, and uses the relay.
func remotePod(addresses ...string) *v1.Pod {
	pod := &v1.Pod{Spec: v1.PodSpec{NodeName: "worker"}}
	pod.Annotations = map[string]string{remoteapi.NamespaceKey: "team", relayKey: "10.0.0.53"}
	for _, address := range addresses {
		pod.Status.PodIPs = append(pod.Status.PodIPs, v1.PodIP{IP: address})
	}
	return pod
}

func listen(t *testing.T) (net.Listener, int32) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", loopback+":0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener, int32(listener.Addr().(*net.TCPAddr).Port)
}

// linkToRelay starts a relay, and returns a function that reads what its one port sends.
func linkToRelay(t *testing.T, c *Controller) (read func() string) {
	t.Helper()
	links, _ := listen(t)
	go relay.NewServer(loopback, c.opts.Log).Serve(t.Context(), links)
	free, port := listen(t)
	check(t, free.Close())
	c.publish(viewFor(c, port), nil)

	r := &relayPod{ctx: t.Context(), serving: true}
	c.relays["relay"] = r
	c.links.Go(func() {
		c.stayLinked(r, func(ctx context.Context) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", links.Addr().String())
		})
	})
	t.Cleanup(c.links.Wait)
	check(t, wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		return r.link != nil, nil
	}))
	return func() string {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", free.Addr().String())
		if err != nil {
			return ""
		}
		defer conn.Close()
		got, _ := io.ReadAll(conn)
		return string(got)
	}
}

func TestOnlyThePodsOfTheNodePass(t *testing.T) {
	c, events := testController(homeService("team", "db"))
	home := homePod(t, "a", "{}")
	c.SetPod(home, remotePod("192.0.2.1"), true)
	read := linkToRelay(t, c)
	equal(t, "", read())
	equal(t, []string{reasonStranger}, events.take())

	c.SetPod(home, remotePod("2001:db8::1", loopback), true)
	equal(t, "a to team/db:80", read())
	c.SetPod(home, remotePod(loopback), true)
	for range relay.MaxPodConnections {
		c.connections.Acquire("b")
	}
	equal(t, "a to team/db:80", read())
	c.ForgetPod(home.UID)
	equal(t, "", read())

	c.SetPod(homePod(t, "b", "{}"), remotePod(loopback), true)
	equal(t, "", read())
	equal(t, []string{reasonLimit}, events.take())
}

func TestWhoHasAnAddress(t *testing.T) {
	const address = "192.0.2.1"
	newer, onHost, dead := remotePod(address), remotePod(address), remotePod(address)
	dead.Status.Conditions = []v1.PodCondition{{Type: v1.PodReadyToStartContainers, Status: v1.ConditionFalse}}
	newer.CreationTimestamp, onHost.Spec.HostNetwork = metav1.Now(), true
	for name, test := range map[string]struct {
		record func(c *Controller, a, b *v1.Pod)
		want   types.UID
		waited time.Duration
	}{
		"a pod":                  {record: func(c *Controller, a, _ *v1.Pod) { c.SetPod(a, remotePod(address), true) }, want: "a"},
		"a stranger":             {record: func(c *Controller, a, _ *v1.Pod) { c.SetPod(a, remotePod("192.0.2.2"), true) }},
		"the host's network":     {record: func(c *Controller, a, _ *v1.Pod) { c.SetPod(a, onHost, true) }},
		"a pod that is not made": {record: func(c *Controller, a, _ *v1.Pod) { c.SetPod(a, nil, false) }},
		"a pod that may be gone": {record: func(c *Controller, a, _ *v1.Pod) { c.SetPod(a, remotePod(address), false) }, waited: relay.AddressWait},
		"the newer of two": {want: "b", record: func(c *Controller, a, b *v1.Pod) {
			c.SetPod(b, newer, true)
			c.SetPod(a, remotePod(address), true)
			c.ForgetPod(a.UID)
		}},
		"a pod whose sandbox has died": {record: func(c *Controller, a, _ *v1.Pod) { c.SetPod(a, dead, true) }, waited: relay.AddressWait},
		"the older of two, once the newer has moved": {want: "a", record: func(c *Controller, a, b *v1.Pod) {
			c.SetPod(b, newer, true)
			c.SetPod(a, remotePod(address), true)
			c.SetPod(b, remotePod("192.0.2.2"), true)
		}},
		"a stranger whose address a later pod inherits": {waited: 2 * time.Second, record: func(c *Controller, a, b *v1.Pod) {
			c.SetPod(a, remotePod(), true)
			time.AfterFunc(time.Second, func() { c.SetPod(b, remotePod(address), true) })
			time.AfterFunc(2*time.Second, func() { c.ForgetPod(a.UID) })
		}},
		"a pod that pulls a second image": {want: "a", waited: time.Minute, record: func(c *Controller, a, _ *v1.Pod) {
			c.SetPod(a, remotePod(), true)
			time.AfterFunc(time.Minute, func() { c.SetPod(a, remotePod(address), true) })
		}},
		"a stranger, while a pod starts": {waited: time.Second, record: func(c *Controller, a, _ *v1.Pod) {
			c.SetPod(a, remotePod(), true)
			time.AfterFunc(time.Second, func() { c.SetPod(a, remotePod("192.0.2.2"), true) })
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c, _ := testController()
				test.record(c, homePod(t, "a", "{}"), homePod(t, "b", "{}"))
				began := time.Now()
				equal(t, test.want, c.identify(t.Context(), netip.MustParseAddr(address)))
				equal(t, test.waited, time.Since(began))
			})
		})
	}
}

func TestPodIsDialledThroughTheRelay(t *testing.T) {
	c, _ := testController()
	c.SetPod(homePod(t, "a", "{}"), remotePod(loopback), true)
	server, port := listen(t)
	_, err := c.DialPod(t.Context(), "a", port)
	equal(t, true, errors.Is(err, ErrNoLink))

	linkToRelay(t, c)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	conn, err := c.DialPod(ctx, "a", port)
	check(t, err)
	accepted, err := server.Accept()
	check(t, err)
	defer accepted.Close()
	_, err = io.WriteString(conn, "hello")
	check(t, err)
	got := make([]byte, 5)
	_, err = io.ReadFull(accepted, got)
	check(t, err)
	equal(t, "hello", string(got))
	cancel()
	_, err = accepted.Read(got)
	equal(t, true, err != nil)

	check(t, server.Close())
	_, err = c.DialPod(t.Context(), "a", port)
	equal(t, true, err != nil && !errors.Is(err, ErrNoLink))
}
