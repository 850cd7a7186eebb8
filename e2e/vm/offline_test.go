package vm

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	manifestDir = "/etc/kubernetes/manifests"
	waitOnline  = "systemd-networkd-wait-online.service"
	// uplinkIP is the address that the guest lacks while the uplink is down.
	uplinkIP = "10.0.2.15"
	password = "open-sesame-4711"

	// holdUpBoot makes the boot wait for the uplink without a limit. As on Ubuntu, remote-fs.target waits too.
	holdUpBoot = `cd /etc/systemd/system
		mkdir remote-fs.target.d ` + waitOnline + `.d
		printf '[Unit]\nWants=network-online.target\nAfter=network-online.target\n' >remote-fs.target.d/online.conf
		printf '[Service]\nExecStart=\nExecStart=/lib/systemd/systemd-networkd-wait-online --timeout=0\n' >` + waitOnline + `.d/for-ever.conf
		systemctl daemon-reload; systemctl start network-online.target remote-fs.target`
)

// edgePods maps the pods that come back with no API server to the page that each serves.
func edgePods() map[string]string {
	return map[string]string{"site": "from a ConfigMap", "vault": password, "claim": volumePage, "static-" + nodeName: "from a file"}
}

// edgePod serves the file /page/index.html, and stays on a node that is unreachable.
func edgePod(name, prepare string) *v1.Pod {
	pod := newPod("container", name, prepare+"\ntrap 'exit 0' TERM; httpd -h /page; echo serving; idle")
	pod.Spec.Tolerations = append(pod.Spec.Tolerations, v1.Toleration{Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute})
	harness.MainOf(pod).ImagePullPolicy = v1.PullAlways
	return pod
}

func (s *story) createConfigMapPod(t *testing.T, name, page string) {
	t.Helper()
	s.kubectl(t, "create", "configmap", name, "--from-literal=index.html="+page)
	pod := edgePod(name, "")
	harness.Mount(pod, "page", harness.ConfigMapVolume(name))
	s.create(t, pod)
}

func (s *story) prepareEdge(t *testing.T) {
	pages := edgePods()
	static := edgePod("static", "mkdir /page; echo "+pages["static-"+nodeName]+" >/page/index.html")
	static.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
	manifest, err := json.Marshal(static)
	expect.NoError(t, err)
	_, err = s.vm.try(t.Context(), "mkdir -p "+manifestDir+"; cat >"+manifestDir+"/static.json", bytes.NewReader(manifest))
	expect.NoError(t, err)
	s.configure(t, "VKUBELET_STATIC_POD_PATH="+manifestDir, "VKUBELET_METRICS_ADDR="+uplinkIP+":10255")
	s.vm.run(t, holdUpBoot+"; systemctl restart "+agentUnit)

	s.createConfigMapPod(t, "site", pages["site"])
	s.kubectl(t, "create", "secret", "generic", "vault", "--from-literal=index.html="+password)
	vault := edgePod("vault", "")
	harness.Mount(vault, "page", harness.SecretVolume("vault"))
	s.create(t, vault)

	for name := range pages {
		s.addresses[name] = s.awaitPod(t, name, "be Ready", harness.Ready).Status.PodIP
	}
	s.awaitPages(t, pages)
	search := fmt.Sprintf("grep -l -e %s -e %s", password, base64.RawStdEncoding.EncodeToString([]byte(password)))
	expect.Equal(t, "files on the disk with the Secret", s.vm.run(t, "find /var/lib/vkubelet /var/log -xdev -type f -exec "+search+" {} + || true"), "")
}

// awaitPages asks each pod at the address that it had when it was made.
func (s *story) awaitPages(t *testing.T, pages map[string]string) {
	t.Helper()
	for name, page := range pages {
		s.vm.await(t, fetch(s.addresses[name], 80, "/"), page)
	}
}

// fetch is a script that prints the last line of a page.
func fetch(ip string, port int, path string) string {
	return fmt.Sprintf(`exec 3<>/dev/tcp/%s/%d; printf 'GET %s HTTP/1.0\r\n\r\n' >&3; tail -n 1 <&3`, ip, port, path)
}

// startTime tells one run of a container from another.
const startTime = "cut -d' ' -f22 /proc/1/stat"

// awaitOfflinePods waits for a boot with the uplink down, and returns when each pod's container started.
func (s *story) awaitOfflinePods(t *testing.T, pages map[string]string) map[string]string {
	t.Helper()
	s.vm.await(t, show(agentUnit, "ActiveState", "NRestarts"), "active 0")
	s.awaitPages(t, pages)
	expect.Contains(t, "the status line", s.vm.run(t, show(agentUnit, "StatusText")), "offline")
	expect.Equal(t, "the wait for the network", s.vm.run(t, show(waitOnline, "ActiveState")), "activating")
	expect.Equal(t, "the default route", s.vm.run(t, "ip route show default"), "")

	started := map[string]string{}
	for name := range pages {
		started[name] = s.vm.run(t, "vkubelet exec "+name+" -- "+startTime)
	}
	return started
}

// awaitReconnection expects the pods that waited to start, and the others to run on.
func (s *story) awaitReconnection(t *testing.T, started map[string]string) {
	t.Helper()
	s.vm.await(t, show(agentUnit, "StatusText")+" | grep -c 'is Ready'", "1")
	s.vm.await(t, fetch(uplinkIP, 10255, "/healthz"), "ok")
	for _, name := range lastingPods() {
		s.vm.await(t, "vkubelet exec "+name+" -- echo back", "back")
	}
	s.vm.await(t, "vkubelet exec site -- sh -c 'test -s /var/run/secrets/kubernetes.io/serviceaccount/token && echo token'", "token")
	for name, start := range started {
		s.restarts[name]++
		pod := s.awaitPod(t, name, "report its restart", func(pod *v1.Pod) bool {
			return harness.Ready(pod) && harness.StatusOf(pod, "main").RestartCount >= s.restarts[name]
		})
		expect.Equal(t, name+"'s restarts", harness.StatusOf(pod, "main").RestartCount, s.restarts[name])
		expect.Equal(t, name+"'s address", pod.Status.PodIP, s.addresses[name])
		expect.Equal(t, name+"'s start", s.exec(t, name, startTime), start+"\n")
	}
	expect.Equal(t, "the agent", s.vm.run(t, show(agentUnit, "ActiveState", "NRestarts")), "active 0")
	expect.NoError(t, s.RestartControllers(t.Context()))
}

func (s *story) reboot(t *testing.T) {
	bootID := s.awaitReadyNode(t).Status.NodeInfo.BootID
	// On a slow machine, the outage could outlast the default tolerations.
	s.StopControllers()
	s.vm.shutDownForReboot(t)
	s.vm.setUplink(t, false)
	started := s.awaitOfflinePods(t, edgePods())
	s.checkShutdown(t)
	s.checkConsole(t)

	s.vm.setUplink(t, true)
	s.awaitReconnection(t, started)
	for _, name := range lastingPods() {
		pod := s.awaitPod(t, name, "be back", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
		expect.Equal(t, name+"'s restarts", harness.StatusOf(pod, "main").RestartCount, 1)
		// The keeper that started it has been stopped since, and a later one killed.
		expect.Equal(t, name+"'s last run", harness.Ending(harness.StatusOf(pod, "main").LastTerminationState), "Completed 0")
	}
	if s.awaitReadyNode(t).Status.NodeInfo.BootID == bootID {
		t.Errorf("the Node still has the boot ID %q", bootID)
	}
	expect.Equal(t, "the container's limits", s.exec(t, "web", showLimits), resizedLimits)
}

// checkShutdown looks back at the last boot's end.
func (s *story) checkShutdown(t *testing.T) {
	t.Helper()
	console, err := os.ReadFile(s.vm.console)
	expect.NoError(t, err)
	expect.Lacks(t, "the console at the shutdown", string(console), "Failed to remount")
	expect.Equal(t, "what the pod did at the shutdown", s.vm.run(t, "cat "+evidenceDir+"/shutdown"), "preStop\nTERM")
	s.expectDriverCalls(t, unmounting+" "+mounting)

	journal := s.vm.run(t, "journalctl --boot=-1 --output=cat --identifier=systemd")
	_, shutdown, _ := strings.Cut(journal[max(0, strings.LastIndex(journal, "Started "+agentUnit)):], "systemctl reboot")
	during, after, _ := strings.Cut(shutdown, "Stopped "+agentUnit)
	outlasting := []string{
		"Stopping " + keeperUnit, "Stopping systemd-networkd.service", "Unmounting var-lib-vkubelet",
		"Stopped target network.target", "Stopped target network-online.target", "Stopped target remote-fs.target",
	}
	expect.Lacks(t, "the shutdown before the agent's end", during, outlasting...)
	expect.Contains(t, "the shutdown after the agent's end", after, outlasting...)
	// A node that cannot join would otherwise hold up the boot.
	expect.Lacks(t, "what waits for the agent", s.vm.run(t, show(agentUnit, "Before")), "multi-user.target")
}

// checkConsole does what an operator at the keyboard would, while the uplink is down.
func (s *story) checkConsole(t *testing.T) {
	t.Helper()
	t.Log("\n" + s.vm.run(t, "vkubelet pods; "+show(agentUnit, "StatusText")))
	var list v1.PodList
	expect.NoError(t, json.Unmarshal([]byte(s.vm.run(t, "vkubelet pods -o json")), &list))
	running := map[string]bool{}
	for _, pod := range list.Items {
		running[pod.Name] = harness.Running("main")(&pod)
	}
	expect.Equal(t, "which pods run", running, map[string]bool{
		"site": true, "vault": true, "static-" + nodeName: true, "driver": true, "claim": true, "web": false, "shared": false,
	})
	expect.Contains(t, "the pods", s.vm.run(t, "vkubelet pods -o json"), "VKUBELET_OFFLINE_PODS=all")
	expect.Equal(t, "the logs", s.vm.run(t, "vkubelet logs site"), "serving")
	expect.Equal(t, "an exec", s.vm.run(t, "echo typed | vkubelet exec -i site -- cat"), "typed")

	const complete = `set +e; . /usr/share/bash-completion/bash_completion; __load_completion vkubelet
		COMP_LINE='vkubelet lo' COMP_POINT=11 COMP_WORDS=(vkubelet lo) COMP_CWORD=1
		$(complete -p vkubelet | sed -E 's/.*-F ([^ ]+).*/\1/') vkubelet lo vkubelet; echo "${COMPREPLY[@]}"`
	expect.Equal(t, "bash's completion", s.vm.run(t, complete), "logs")
}

// powerCut also loses the time, as a machine with no battery does.
func (s *story) powerCut(t *testing.T) {
	// What the agent has not forced to the disk of this new pod is lost.
	pages := edgePods()
	pages["recent"] = "from just before"
	s.createConfigMapPod(t, "recent", pages["recent"])
	s.addresses["recent"] = s.awaitPod(t, "recent", "be Ready", harness.Ready).Status.PodIP
	s.StopControllers()
	s.vm.run(t, "hwclock --set --noadjfile --utc --date 2001-01-01")
	s.vm.setUplink(t, false)
	s.vm.cutPower(t)

	started := s.awaitOfflinePods(t, pages)
	// systemd moves the clock on to the day on which it was built.
	s.vm.run(t, fmt.Sprintf("test $(date +%%s) -lt %d", time.Now().Add(-24*time.Hour).Unix()))
	expect.Equal(t, "the logs", s.vm.run(t, "vkubelet logs site"), "serving")

	// No certificate is valid until the clock is set, as NTP would.
	s.vm.setUplink(t, true)
	s.vm.await(t, show(agentUnit, "StatusText")+" | grep -c 'not yet valid'", "1")
	s.vm.run(t, fmt.Sprintf("date --set=@%d; hwclock --systohc --noadjfile --utc", time.Now().Unix()))
	s.awaitReconnection(t, started)
}
