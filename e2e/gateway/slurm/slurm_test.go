package slurm

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
)

// startSiteDNS is the compute node's name server. It knows one record.
func startSiteDNS(t *testing.T, record string) {
	known, err := dns.NewRR(record)
	expect.NoError(t, err)
	conn, err := net.ListenPacket("udp", machine.IP+":53")
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	go func() {
		_ = dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, request *dns.Msg) {
			reply := new(dns.Msg).SetRcode(request, dns.RcodeNameError)
			if request.Question[0].Name == known.Header().Name {
				reply.Rcode, reply.Answer = dns.RcodeSuccess, []dns.RR{known}
			}
			_ = w.WriteMsg(reply)
		}))
	}()
}

func TestPodQueriesPostgreSQLAtHomeAndStrangersDoNot(t *testing.T) {
	t.Parallel()
	startSiteDNS(t, "licences.site.example. A 198.51.100.77")
	n := newNode(t)
	n.Start()
	db := n.StartPostgres("db", "true")
	// The pod has the Service's port too, on all its addresses.
	client := n.Pod("client", "httpd -p 5432 && "+gatewaysite.Idle)
	client.Spec.DNSConfig = &v1.PodDNSConfig{Searches: []string{"site.example"}}
	client = n.Run(client)
	for _, host := range []string{"db", "db." + n.Name + ".svc.cluster.local", "$DB_SERVICE_HOST"} {
		awaitOutput(n, client, gatewaysite.Query(host)+" | sed s/^/answer:/", "answer:db")
	}
	expect.Equal(t, "resolv.conf", run(n, client, "cat /etc/resolv.conf").Stdout,
		"search "+n.Name+".svc.cluster.local svc.cluster.local cluster.local site.example\nnameserver 192.0.0.53\noptions ndots:5\n")
	awaitOutput(n, client, "nslookup -type=a licences.site.example", "198.51.100.77")
	expect.Equal(t, "the pod's addresses", run(n, client, "ip -o address show scope global | awk '{print $2, $4}'").Stdout, "eth0 192.0.0.100/24\n")
	expect.Contains(t, "a container's change of the link", run(n, client, "ip link set svc0 down").Stdout, "not permitted")

	t.Log("another user of the compute node")
	asStranger := func(script string) harness.Outcome {
		return harness.Execute(t, site.CommandOnNode(t.Context(), slurmsite.Stranger(), "sh", "-c", "exec 2>&1; "+script))
	}
	expect.Contains(t, "the stranger's connection", asStranger("busybox nc -w 5 "+db.Spec.ClusterIP+" 5432").Stdout, "unreachable")
	expect.Lacks(t, "the compute node's listeners", asStranger("busybox netstat -lntu").Stdout, ":5432 ", "192.0.0.53")
	expect.Contains(t, "the stranger's look at the job's namespaces",
		asStranger(`for pid in $(pgrep -u alice -f slurm-pod); do ls /proc/$pid/fd/; done`).Stdout, "Permission denied")

	t.Log("a pod of another namespace")
	outsider := n.Pod("outsider", gatewaysite.Idle)
	outsider.Spec.DNSPolicy = v1.DNSClusterFirstWithHostNet // On a pod's own network, that is ClusterFirst.
	outsider.Namespace = n.Name + "-other"
	n.CreateNamespace(outsider.Namespace)
	others := n.Admin.CoreV1().Pods(outsider.Namespace)
	_, err := others.Create(t.Context(), outsider, metav1.CreateOptions{})
	expect.NoError(t, err)
	t.Cleanup(func() { _ = others.Delete(context.Background(), outsider.Name, *metav1.NewDeleteOptions(1)) })
	awaitOutput(n, outsider, gatewaysite.Query("db."+n.Name), "could not translate host name")
	awaitOutput(n, outsider, gatewaysite.Query(db.Spec.ClusterIP), "failed")

	t.Log("a later export, and a later port")
	n.Kubectl("label", "--overwrite", "service/db", gateway.ExportLabel+"=all")
	awaitOutput(n, outsider, gatewaysite.Query("db."+n.Name)+" | sed s/^/answer:/", "answer:db")
	n.Kubectl("patch", "service/db", `--patch={"spec":{"ports":[{"name":"later","port":543,"targetPort":5432}]}}`)
	awaitOutput(n, client, "PGPORT=543 "+gatewaysite.Query("db")+" | sed s/^/answer:/", "answer:db")

	t.Log("the end of the export")
	n.Kubectl("label", "service/db", gateway.ExportLabel+"-")
	awaitOutput(n, client, gatewaysite.Query(db.Spec.ClusterIP), "Connection refused")
	awaitOutput(n, client, gatewaysite.Query("db"), "could not translate host name")
}

func get(ctx context.Context, url string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	request.Close = true
	response, err := (&http.Client{Timeout: 20 * time.Second}).Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

// One server binds the pod's address alone, and the other its loopback. The look-up waits until the agent is away.
const webScript = `
mkdir /tmp/www && cd /tmp/www && seq 500000 >index.html
httpd -p 192.0.0.100:8080 && httpd -p 127.0.0.1:8081 || exit
(until [ -e /scratch/away ]; do sleep 0.1; done; nslookup -type=a db.$NAMESPACE.svc.cluster.local && touch /scratch/resolved) &
` + gatewaysite.Idle

func TestServerInAJobAnswersOnAClusterIPAndBothWaysOutlastTheAgent(t *testing.T) {
	t.Parallel()
	scratch, err := slurmsite.User().MkdirTemp()
	expect.NoError(t, err)
	n := newNode(t, "VKUBELET_ALLOWED_HOST_PATHS="+scratch)
	n.Start()
	n.StartPostgres("db", "true")
	web := n.Pod("web", webScript)
	web.Labels = map[string]string{"app": "web"}
	harness.Mount(web, "scratch", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: scratch}})
	harness.MainOf(web).Env = []v1.EnvVar{{Name: "NAMESPACE", Value: n.Name}}
	harness.MainOf(web).Ports = []v1.ContainerPort{{Name: "http", ContainerPort: 8080}}
	service, err := n.Admin.CoreV1().Services(n.Name).Create(t.Context(), &v1.Service{ObjectMeta: harness.Named("web"), Spec: v1.ServiceSpec{
		Selector: web.Labels,
		Ports:    []v1.ServicePort{{Name: "http", Port: 80, TargetPort: intstr.FromString("http")}, {Name: "private", Port: 8081}},
	}}, metav1.CreateOptions{})
	expect.NoError(t, err)
	web = n.Run(web)

	bothWaysWork := func() {
		t.Helper()
		expect.Eventually(t, "the whole page on the ClusterIP", func(ctx context.Context) error {
			page, err := get(ctx, "http://"+service.Spec.ClusterIP)
			if lines := strings.Count(page, "\n"); err == nil && lines != 500000 {
				t.Fatalf("the page has %d lines", lines)
			}
			return err
		})
		awaitOutput(n, web, gatewaysite.Query("db")+" | sed s/^/answer:/", "answer:db")
	}
	bothWaysWork()
	expect.Equal(t, "that short connections reuse ports", run(n, web, "cat /proc/sys/net/ipv4/tcp_tw_reuse").Stdout, "1\n")
	if _, err := get(t.Context(), "http://"+service.Spec.ClusterIP+":8081"); err == nil {
		t.Error("a Service reached a server on the pod's loopback")
	}

	n.Kill()
	expect.NoError(t, os.WriteFile(filepath.Join(scratch, "away"), nil, 0o644))
	expect.Eventually(t, "the name to resolve with no agent", func(context.Context) error {
		_, err := os.Stat(filepath.Join(scratch, "resolved"))
		return err
	})
	n.Start()
	bothWaysWork()
	expect.Equal(t, "the restarts", harness.StatusOf(n.Get(web), "main").RestartCount, 0)

	for range link.MaxConnections + 1 {
		// The last may be reset before the dial returns.
		if conn, err := net.Dial("tcp", service.Spec.ClusterIP+":80"); err == nil {
			defer conn.Close()
		}
	}
	expect.Contains(t, "the event", n.AwaitEvent(web, "TooManyConnections").Message, "from a Service")
}

func TestPodOnTheHostsNetworkIsToldWhyItReachesNoService(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.Pod("host", gatewaysite.Idle)
	pod.Spec.HostNetwork = true
	pod = n.Run(pod)
	expect.Contains(t, "the event", n.AwaitEvent(pod, "ServicesUnreachable").Message, "the compute node's network")
	expect.Equal(t, "resolv.conf", run(n, pod, "cat /etc/resolv.conf").Stdout, "nameserver "+machine.IP+"\n")

	report := harness.Execute(t, n.Subcommand("doctor", "--trial")).Stdout
	expect.Contains(t, "doctor's report", strings.Join(strings.Fields(report), " "), "ok exported Services")
}
