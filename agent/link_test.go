package agent

import (
	"errors"
	"fmt"
	"log/slog"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

func TestHeldEventsAreBoundedAndARepeatDisplacesNoOther(t *testing.T) {
	link := providerLink{agent: &agent{Options: Options{Log: slog.New(slog.DiscardHandler)}}}
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "a"}}
	link.Event(provider.Event{Pod: pod, Reason: "Killing"})
	for i := range 2 * maxHeldEvents {
		link.Event(provider.Event{Pod: pod, Reason: "Unhealthy", Message: fmt.Sprint(i)})
	}
	if len(link.held) != 2 || link.held[0].Reason != "Killing" || link.held[1].Message != fmt.Sprint(2*maxHeldEvents-1) {
		t.Errorf("want the first event and the last repeat, got %v", link.held)
	}

	for i := range maxHeldEvents {
		link.Event(provider.Event{Pod: pod, Container: fmt.Sprint(i), Reason: "Started"})
	}
	if len(link.held) != maxHeldEvents || link.held[0].Container != "0" {
		t.Errorf("want the last %d events, got %d from %v on", maxHeldEvents, len(link.held), link.held[0])
	}
}

func TestAProviderThatNeedsTheClusterIDIsNotOpenedWithoutIt(t *testing.T) {
	state, err := statedir.Open(t.TempDir(), statedir.Tenant{Node: "edge", Provider: "farm"})
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(state.Bind(), state.Close()); err != nil {
		t.Fatal(err)
	}
	kind := provider.Kind{Capabilities: provider.Capabilities{HostLocal: true, NeedsClusterID: true}}
	for id, want := range map[setting.LabelValue]bool{"": false, "given": true} {
		a := &agent{Options: Options{Config: &config.Config{Kind: kind, ClusterID: id}}, state: state}
		if got := a.opensOffline(); got != want {
			t.Errorf("with the cluster ID %q, opensOffline is %t", id, got)
		}
	}
}
