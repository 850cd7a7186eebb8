package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

type observer struct {
	provider.Observer
	changed []string
	events  []provider.Event
}

func (o *observer) PodChanged(uid types.UID)   { o.changed = append(o.changed, string(uid)) }
func (o *observer) Event(event provider.Event) { o.events = append(o.events, event) }

func TestExportsFollowTheLabel(t *testing.T) {
	var seen observer
	exports := NewExports(NewGroup(Options{Pods: podList{runningPod("shop", "near"), runningPod("lab", "far")}}), &seen)
	tcp, udp := v1.ServicePort{Port: 5432, Protocol: v1.ProtocolTCP}, v1.ServicePort{Port: 53, Protocol: v1.ProtocolUDP}
	service := func(scope, ip string, ports ...v1.ServicePort) *v1.Service {
		return &v1.Service{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db", Labels: map[string]string{gateway.ExportLabel: scope}},
			Spec:       v1.ServiceSpec{ClusterIP: ip, Ports: ports},
		}
	}
	var before *v1.Service
	for i, step := range []struct {
		service         *v1.Service
		openTo, changed string
	}{
		{service("", "10.96.0.5", tcp), "", ""},
		{service("true", "10.96.0.5", tcp), "shop", "near"},
		{service("true", "10.96.0.5", tcp, udp), "shop", ""},
		{service("all", "10.96.0.5", tcp), "shop lab", "far"},
		{service("all", "10.96.0.6", tcp), "shop lab", "near far"},
		{service("all", "10.96.0.6", udp), "", "near far"},
		{service("all", v1.ClusterIPNone, tcp), "", ""},
		{service("yes", "10.96.0.6", tcp), "", ""},
		{service("true", "10.96.0.6", tcp), "shop", "near"},
		{nil, "", "near"},
	} {
		seen.changed = nil
		exports.ServiceChanged(before, step.service)
		before = step.service
		var openTo []string
		for _, namespace := range []string{"shop", "lab"} {
			for _, exported := range exports.For(namespace) {
				openTo = append(openTo, namespace)
				if !slices.Equal(exported.Spec.Ports, []v1.ServicePort{tcp}) {
					t.Errorf("step %d: the ports are %v", i, exported.Spec.Ports)
				}
			}
		}
		if strings.Join(openTo, " ") != step.openTo || strings.Join(seen.changed, " ") != step.changed {
			t.Errorf("step %d: open to %q with a Sync of %q, want %q and %q", i, openTo, seen.changed, step.openTo, step.changed)
		}
	}
}

func TestPodReachesAnExportOrGetsOneEvent(t *testing.T) {
	r := newRig(t, nil, runningPod("shop", "web"))
	var seen observer
	exports := NewExports(r.group, &seen)
	r.publish("home", "192.0.2.1")
	go func() {
		_ = tunnel.Serve(r.welcome(11000), func(_ context.Context, request gateway.Request, call tunnel.Call) {
			if request.Service != "db" {
				call.Refuse(errors.New("it is not exported"))
				return
			}
			fmt.Fprint(call.Accept(), request)
		})
	}()

	conn := must(exports.Dial(t.Context(), "web", types.NamespacedName{Namespace: "shop", Name: "db"}, 5432))
	if got, err := io.ReadAll(conn); string(got) != "{service web shop db 5432}" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	for range 3 {
		_, err := exports.Dial(t.Context(), "web", types.NamespacedName{Namespace: "shop", Name: "vault"}, 443)
		wantError(t, err, "port 443 of the Service shop/vault: it is not exported")
	}
	if len(seen.events) != 1 || !seen.events[0].Warning || seen.events[0].Pod.UID != "web" {
		t.Errorf("got the events %v, want one warning", seen.events)
	}
	_, err := exports.Dial(t.Context(), "stranger", types.NamespacedName{Namespace: "shop", Name: "db"}, 5432)
	wantError(t, err, "no such pod")
}

func TestDialWaitsOnlyBrieflyForTheLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		exports := NewExports(NewGroup(Options{Nodes: []Node{{Name: "edge"}}, Pods: podList{runningPod("shop", "web")}}), &observer{})
		start := time.Now()
		_, err := exports.Dial(t.Context(), "web", types.NamespacedName{Namespace: "shop", Name: "db"}, 5432)
		wantError(t, err, "not up yet")
		if waited := time.Since(start); waited != linkTimeout {
			t.Errorf("it waited for %s", waited)
		}
	})
}
