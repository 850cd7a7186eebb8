package hosts

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// site is a script that writes a web site into the current folder. The page "who" gives the
// server's $NAME and the client's address, and "ask" fetches that from another, with no agent's help.
const site = `
mkdir -p cgi-bin
cat >cgi-bin/who <<'END'
#!/bin/sh
printf '\r\n%s %s' "$NAME" "$REMOTE_ADDR"
END
cat >cgi-bin/ask <<'END'
#!/bin/sh
printf '\r\n'
busybox timeout 2 busybox wget -qO- "http://$QUERY_STRING/cgi-bin/who" 2>&1
END
chmod +x cgi-bin/*
`

// client can fetch the page "who" from a host and port.
type client interface {
	ask(target string) string
}

func (s *station) fetch(target, page string) string { return s.get(target + "/cgi-bin/" + page) }

// get returns the page, or else why not. It soon gives up on packets that are lost.
func (s *station) get(page string) string {
	cmd := child.CommandIn(s.netns, "busybox", "timeout", "3", "busybox", "wget", "-qO-", "http://"+page)
	cmd.Env = []string{} // No proxy.
	result := harness.Execute(s.t, cmd)
	return result.Stdout + result.Stderr
}

func (s *station) ask(target string) string { return s.fetch(target, "who") }

// outsiderName is what a station that is no node answers.
const outsiderName = "outsider"

func newOutsider(t *testing.T, number int) *station {
	t.Helper()
	s := plugIn(t, number)
	cmd := child.CommandIn(s.netns, "busybox", "sh", "-c", site+"exec busybox httpd -f")
	cmd.Dir, cmd.Env = t.TempDir(), []string{"NAME=" + outsiderName}
	process, err := child.Start(cmd, cmd.Dir+"/log")
	expect.NoError(t, err)
	t.Cleanup(process.Kill)
	return s
}

// server is a pod that serves the site.
type server struct {
	*v1.Pod
	host host
}

// runServer returns a Ready pod, which is named after its host.
func (h host) runServer(ports ...v1.ContainerPort) server {
	h.T.Helper()
	pod := h.Pod("on-"+h.Name, "trap 'exit 0' TERM; cd /tmp"+site+"httpd; idle")
	pod.Labels = map[string]string{"app": pod.Name}
	main := harness.MainOf(pod)
	main.Image, main.Env = registryAddress+"/"+imageName, []v1.EnvVar{{Name: "NAME", Value: pod.Name}}
	main.Ports = ports
	return server{h.Run(pod), h}
}

func (s server) address(f family) string {
	i := slices.IndexFunc(s.Status.PodIPs, func(ip v1.PodIP) bool { return strings.Contains(ip.IP, ":") == (f == ipv6) })
	return s.Status.PodIPs[i].IP
}

func (s server) ask(target string) string { return s.host.fetch(web(s.address(ipv4)), "ask?"+target) }

// expose gives the pod a dual-stack Service until the test ends.
func (s server) expose(name string, spec v1.ServiceSpec) *v1.Service {
	t, services := s.host.T, s.host.Admin.CoreV1().Services(s.Namespace)
	t.Helper()
	spec.Selector, spec.IPFamilyPolicy = s.Labels, new(v1.IPFamilyPolicyRequireDualStack)
	service, err := services.Create(t.Context(), &v1.Service{ObjectMeta: harness.Named(name), Spec: spec}, metav1.CreateOptions{})
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, services.Delete(context.Background(), name, metav1.DeleteOptions{})) })
	return service
}

func web(address string) string { return net.JoinHostPort(address, "80") }

// awaitAnswer waits until the named server answers at target, and returns the address that it saw.
func awaitAnswer(t *testing.T, from client, target, name string) (seen string) {
	t.Helper()
	expect.Eventually(t, name+" to answer at "+target, func(context.Context) error {
		answer := from.ask(target)
		text, right := strings.CutPrefix(answer, name+" ")
		address, err := netip.ParseAddr(strings.Trim(text, "[]"))
		if !right || err != nil {
			return fmt.Errorf("the answer is %q", answer)
		}
		seen = address.Unmap().String()
		return nil
	})
	return seen
}

// meet expects two pods to reach each other, and to see each other's own addresses.
func meet(t *testing.T, a, b server) {
	t.Helper()
	for _, f := range families() {
		expect.Equal(t, b.Name+" sees", awaitAnswer(t, a, web(b.address(f)), b.Name), a.address(f))
		expect.Equal(t, a.Name+" sees", awaitAnswer(t, b, web(a.address(f)), a.Name), b.address(f))
	}
}
