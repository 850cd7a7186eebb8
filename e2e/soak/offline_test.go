package soak

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// offlineFlag is the file by which a run knows that it began with no API server.
const offlineFlag = "offline"

func stayWhileUnreachable() v1.Toleration {
	return v1.Toleration{Key: v1.TaintNodeUnreachable, Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute}
}

// offlineBoot holds one node's pods of each kind that an offline boot treats differently.
// The round's other pods are in whatever state the boot finds them, and are judged with the round.
type offlineBoot struct {
	// These come back. deleted is deleted meanwhile, and static has its manifest changed.
	web, deleted, static *story
	// held does not tolerate the outage, and waits for its end.
	held *story
	// These never run again.
	terminating, finished, once *story
	// address is that of web before the boot.
	address string
}

// playOfflineBoot cuts the link and the power, and restores the link once pods run again and more faults have come.
func playOfflineBoot(t *testing.T, nodes []*node, r round, f fault) {
	boots := map[*node]*offlineBoot{}
	for _, n := range nodes {
		boots[n] = newOfflineBoot(n, r)
	}
	phase := func(do func(*offlineBoot)) {
		ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
		defer cancel()
		each(nodes, func(n *node) {
			for _, s := range boots[n].stories() {
				s.ctx = ctx
			}
			do(boots[n])
		})
	}

	phase((*offlineBoot).prepare)
	sufferTogether(nodes, bootOffline, func() {
		each(nodes, func(n *node) { n.Proxy.Cut() })
		sufferTogether(nodes, cutPower, func() {
			powerCycle(t, nodes, func() { each(nodes, func(n *node) { n.Release(offlineFlag) }) })
		})
		phase((*offlineBoot).runOffline)
		for _, other := range f.meanwhile {
			time.Sleep(other.after)
			each(nodes, func(n *node) { n.suffer(other) })
		}
		for _, n := range nodes {
			expect.NoError(t, os.Remove(n.Scratch(offlineFlag)))
			n.Proxy.Restore()
		}
	})
	phase((*offlineBoot).checkReconnection)
	phase((*offlineBoot).removePods)
}

func newOfflineBoot(n *node, r round) *offlineBoot {
	// The stories take turns, so they can share it.
	random := rand.New(rand.NewPCG(r.seed, 2*lanes))
	role := func(name string) *story {
		return n.newStory(n.T.Context(), fmt.Sprintf("r%d-%s", r.number, name), random)
	}
	return &offlineBoot{
		web: role("web"), deleted: role("deleted"), static: role("static"), held: role("held"),
		terminating: role("terminating"), finished: role("finished"), once: role("once"),
	}
}

func (b *offlineBoot) stories() []*story {
	return []*story{b.web, b.deleted, b.static, b.held, b.terminating, b.finished, b.once}
}

// tolerating returns a template whose pod may come back offline, and that stops when it is asked to.
func (s *story) tolerating(policy v1.RestartPolicy, ticks int) *v1.PodTemplateSpec {
	template := s.freshTemplate(policy, behaviour{ticks: ticks}, false)
	template.Spec.Tolerations = []v1.Toleration{stayWhileUnreachable()}
	template.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	if policy == v1.RestartPolicyNever {
		template.Spec.InitContainers = nil // Their first run may fail.
	}
	setEnv(&template.Spec.Containers[0], "OBEYS", "yes")
	return &template
}

func (b *offlineBoot) prepare() {
	b.web.configure()
	web := b.web.tolerating(v1.RestartPolicyAlways, forever)
	b.web.addProbes(web, false)
	held := b.held.tolerating(v1.RestartPolicyAlways, forever)
	held.Spec.Tolerations = nil
	terminating := b.terminating.tolerating(v1.RestartPolicyAlways, forever)
	setEnv(&terminating.Spec.Containers[0], "OBEYS", "")
	for s, template := range map[*story]*v1.PodTemplateSpec{
		b.web: web, b.held: held, b.terminating: terminating,
		b.deleted:  b.deleted.tolerating(v1.RestartPolicyAlways, forever),
		b.finished: b.finished.tolerating(v1.RestartPolicyOnFailure, 0),
		b.once:     b.once.tolerating(v1.RestartPolicyNever, forever),
	} {
		s.createPod(&v1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec})
	}
	b.static.writeManifest()

	for _, s := range []*story{b.terminating, b.web, b.deleted, b.held, b.once} {
		s.await(1, "become Ready", harness.Ready)
		s.awaitRuns(s.name, "begin", latest(1, func(r run) bool { return r.starts > 0 }))
	}
	b.terminating.deletePods(false)
	b.finished.await(1, "finish", harness.Finished)
	b.static.awaitMirror()
	b.terminating.awaitRuns(b.terminating.name, "be signalled", latest(1, func(r run) bool { return r.signalled }))
	for _, pod := range b.web.livePods(b.web.name) {
		b.address = pod.Status.PodIP
	}
}

// latest holds for exactly this many runs, of which the last meets the condition.
func latest(count int, condition func(run) bool) func([]run) bool {
	return func(runs []run) bool { return len(runs) == count && condition(runs[count-1]) }
}

func runsOffline(r run) bool { return r.offline && !r.ended }

func (b *offlineBoot) runOffline() {
	b.static.awaitRuns(b.static.staticBook(), "come back offline", latest(2, runsOffline))
	b.static.writeManifest()
	b.static.awaitRuns(b.static.staticBook(), "start offline", latest(1, runsOffline))
	for _, s := range []*story{b.web, b.deleted} {
		s.awaitRuns(s.name, "come back offline", latest(2, runsOffline))
	}
	if b.web.provider == containerProvider {
		b.web.step("answer at its earlier address", func() error { return b.web.checkAnswer(b.address) })
	}
	b.deleted.deletePods(false)
}

// checkAnswer tells the story's pod from others by its ConfigMap, as it serves its whole file system.
func (s *story) checkAnswer(address string) error {
	request, err := http.NewRequestWithContext(s.ctx, http.MethodGet, "http://"+address+"/config/story", nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && string(body) != s.name {
		return fmt.Errorf("%s answers %s: %q", address, response.Status, body)
	}
	return err
}

func (b *offlineBoot) checkReconnection() {
	readyAgain := func(pod *v1.Pod) bool { return harness.Ready(pod) && harness.StatusOf(pod, mainName).RestartCount == 1 }
	b.web.await(1, "be Ready, with one restart and the earlier address", func(pod *v1.Pod) bool {
		return readyAgain(pod) && pod.Status.PodIP == b.address
	})
	b.held.await(1, "be Ready, with one restart", readyAgain)
	b.held.awaitRuns(b.held.name, "run again", latest(2, func(r run) bool { return r.starts > 0 && !r.offline }))
	b.once.await(1, "fail", func(pod *v1.Pod) bool { return pod.Status.Phase == v1.PodFailed })
	b.static.awaitMirror()
	b.deleted.end()
	b.terminating.end()

	b.deleted.awaitRuns(b.deleted.name, "stop gracefully", latest(2, func(r run) bool { return r.ended && r.code == stoppedCode }))
	b.web.awaitRuns(b.web.name, "be in the run that began offline", latest(2, runsOffline))
	b.static.awaitRuns(b.static.staticBook(), "be in the run that began offline", latest(1, runsOffline))
	for _, s := range []*story{b.terminating, b.finished, b.once} {
		s.awaitRuns(s.name, "stay at one run", latest(1, func(r run) bool { return r.powerCut }))
	}
}

func (b *offlineBoot) removePods() {
	b.static.removeManifest()
	for _, s := range []*story{b.web, b.held, b.finished, b.once} {
		s.deletePods(false)
	}
	for _, s := range b.stories() {
		s.end()
	}
}
