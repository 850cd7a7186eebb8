//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

func (r *rig) awaitFile(t *testing.T, name string) {
	eventually(t, func() bool { return unix.Access(r.dir+"/"+name, unix.F_OK) == nil }, func() string { return name + " never appeared" })
}

func TestAnAddOnIsNoticedWhenItComesAndGoes(t *testing.T) {
	r := newRig(t)
	n := r.open(t)
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- n.Run(ctx) }()
	defer func() {
		cancel()
		must(t, <-ended)
	}()
	await := func(want string) {
		t.Helper()
		for timeout := time.After(20 * time.Second); ; {
			select {
			case <-r.changed:
				if strings.Contains(fmt.Sprint(n.Problem()), want) {
					return
				}
			case <-timeout:
				t.Fatalf("the problem is %v, want %q", n.Problem(), want)
			}
		}
	}
	problem := n.Problem()
	wantError(t, fmt.Errorf("%v", problem), "KubeletNotReady", string(r.options.ConfDir), "VKUBELET_POD_NETWORK=bridge")
	for range 2 {
		writeFile(t, string(r.options.ConfDir)+"/00-broken.conflist", "{")
		await("00-broken.conflist is not valid")
		r.configure(t, "10-addon.conf", "10.3.0.0/24", "addon")
		r.configure(t, "20-later.conflist", "10.4.0.0/24", "ptp")
		await(": addon (install")
		r.plugin(t, "addon", "exec ptp")
		await("<nil>")
		netns, ips := attach(t, n, withPorts("web"))
		serve(t, netns)
		wantSeenAs(t, onHost, ips[0], "80", "10.3.0.1")

		must(t, os.RemoveAll(r.dir+"/etc"))
		await("no CNI configuration in " + string(r.options.ConfDir) + ":")
		must(t, n.Detach(ctx, "uid-web", netns))
		r.wantNothingLeft(t)
		must(t, os.RemoveAll(r.dir+"/opt"))
	}
}

func TestPluginsLearnOfThePodAndNotOfTheAgent(t *testing.T) {
	r := newRig(t)
	t.Setenv("VKUBELET_TOKEN", "hush")
	r.plugin(t, "spy", `{ env; cat; } >"$CNI_COMMAND"; echo '{"cniVersion":"0.4.0","ips":[{"version":"4","address":"10.3.0.9/24"}]}'`)
	r.configure(t, "10.conflist", "10.3.0.0/24", "ptp", `{"type":"spy","capabilities":{"portMappings":true,"bandwidth":true}}`)
	pod := withPorts("web", v1.ContainerPort{ContainerPort: 1}, v1.ContainerPort{ContainerPort: 2, HostPort: 3, HostIP: "192.0.2.1", Protocol: v1.ProtocolSCTP})
	pod.Annotations = map[string]string{"kubernetes.io/egress-bandwidth": "fast"}
	n := r.open(t)
	_, err := n.Attach(t.Context(), pod, newNetns(t))
	wantError(t, err, "kubernetes.io/egress-bandwidth")

	pod.Annotations["kubernetes.io/egress-bandwidth"] = "2M"
	netns, _ := attach(t, n, pod)
	must(t, r.open(t).Detach(t.Context(), pod.UID, netns))
	for _, verb := range []string{"ADD", "DEL"} {
		seen, _ := os.ReadFile(r.dir + "/" + verb)
		for _, want := range []string{
			"CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;K8S_POD_INFRA_CONTAINER_ID=uid-web;K8S_POD_UID=uid-web\n",
			"CNI_NETNS=" + netns,
			`"portMappings":[{"hostPort":3,"containerPort":2,"protocol":"sctp","hostIP":"192.0.2.1"}]`,
			`"bandwidth":{"egressRate":2000000,"egressBurst":4294967295}`,
		} {
			if !strings.Contains(string(seen), want) {
				t.Errorf("%s lacks %s", verb, want)
			}
		}
		if strings.Contains(string(seen), "hush") {
			t.Errorf("%s saw the agent's environment", verb)
		}
	}
}

func TestAFailedAddIsRolledBack(t *testing.T) {
	r := newRig(t)
	r.plugin(t, "faulty", `[ "$CNI_COMMAND" = DEL ] && exit; echo 'daemon is away' >&2; echo '{"code":11,"msg":"try later"}'; exit 1`)
	r.configure(t, "10.conflist", "10.3.0.0/24", "ptp", `{"type":"faulty"}`)
	_, err := r.open(t).Attach(t.Context(), withPorts("web"), newNetns(t))
	wantError(t, err, "faulty", "try later", "daemon is away")
	r.wantNothingLeft(t)
}

func TestACorrectedConfigurationFreesThePodsThatTheFaultyOneHeld(t *testing.T) {
	r := newRig(t)
	r.configure(t, "10.conflist", "10.3.0.0/99", "ptp")
	n, netns := r.open(t), newNetns(t)
	_, err := n.Attach(t.Context(), withPorts("web"), netns)
	wantError(t, err, "10.3.0.0/99")
	r.configure(t, "10.conflist", "10.3.0.0/24", "ptp")
	_, err = n.Attach(t.Context(), withPorts("web"), netns)
	must(t, err)
}

func TestAFailedDelKeepsTheRecord(t *testing.T) {
	r := newRig(t)
	r.plugin(t, "addon", `[ -e away ] && exit 1; exec ptp`)
	r.configure(t, "10.conflist", "10.3.0.0/24", "addon")
	n := r.open(t)
	netns, _ := attach(t, n, withPorts("web"))
	away := writeFile(t, r.dir+"/away", "")
	wantError(t, n.Detach(t.Context(), "uid-web", netns), "addon", "uid-web.json")
	must(t, os.Remove(away))
	must(t, n.Detach(t.Context(), "uid-web", netns))
	r.wantNothingLeft(t)
}

func TestACancelledAddIsRolledBack(t *testing.T) {
	r := newRig(t)
	r.plugin(t, "slow", `ptp; [ "$CNI_COMMAND" = DEL ] && exit; touch added; sleep 600`)
	r.configure(t, "10.conflist", "10.3.0.0/24", "slow")
	n, netns := r.open(t), newNetns(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		_, err := n.Attach(ctx, withPorts("web"), netns)
		ended <- err
	}()
	r.awaitFile(t, "added")
	cancel()
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	r.wantNothingLeft(t)
}

func TestDetachWaitsForThePluginOfAKilledAgent(t *testing.T) {
	r := newRig(t)
	must(t, unix.Mkfifo(r.dir+"/gate", 0o600))
	r.plugin(t, "slow", `[ "$CNI_COMMAND" = DEL ] && exec ptp; cat >conf; touch began; read _ <gate; ptp <conf >out && touch added`)
	r.configure(t, "10.conflist", "10.3.0.0/24", "slow")
	netns := newNetns(t)
	agent := exec.CommandContext(t.Context(), "/proc/self/exe", asAgent, r.dir, netns)
	agent.Stderr = os.Stderr
	must(t, agent.Start())
	r.awaitFile(t, "began")
	must(t, agent.Process.Kill())
	_ = agent.Wait()

	n := r.open(t)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	early := n.Detach(ctx, "uid-web", netns)
	must(t, os.WriteFile(r.dir+"/gate", []byte("\n"), 0o600))
	wantError(t, early, "an earlier agent")
	must(t, n.Detach(t.Context(), "uid-web", netns))
	r.awaitFile(t, "added")
	r.wantNothingLeft(t)
}
