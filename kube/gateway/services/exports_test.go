package services

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube/gateway"
)

const asGateway = `metadata: {namespace: gate, labels: {app: gateway}}`

func TestAGrantLastsAsLongAsItsRight(t *testing.T) {
	const toWeb = egress + `[{to: [{podSelector: {matchLabels: {app: web}}}]}]`
	for name, test := range map[string]struct {
		change  func(*testing.T, *rig)
		revoked bool
		events  []string
	}{
		"a rollout": {change: func(t *testing.T, r *rig) {
			r.put("pods", newPod(t, "b", atHome, terminating, notReady))
			pass(time.Second)
			r.remove("pods", "b")
			r.put("pods", newPod(t, "b2", `spec: {nodeName: home}, status: {phase: Pending}`))
			pass(time.Second)
			r.put("pods", newPod(t, "b2", atHome))
		}},
		"the caller terminates": {change: func(t *testing.T, r *rig) { r.put("pods", newPod(t, "caller", asClient, terminating)) }},
		"a wider scope":         {change: func(t *testing.T, r *rig) { r.put("services", newService(t, "web", exportedToAll)) }},
		"the caller ends":       {revoked: true, change: func(t *testing.T, r *rig) { r.put("pods", newPod(t, "caller", asClient, succeeded)) }},
		"the label goes":        {revoked: true, change: func(t *testing.T, r *rig) { r.put("services", newService(t, "web")) }},
		"the Service goes":      {revoked: true, change: func(_ *testing.T, r *rig) { r.remove("services", "web") }},
		"the port goes": {revoked: true, change: func(t *testing.T, r *rig) {
			r.put("services", newService(t, "web", exported, `spec: {ports: [{port: 81}]}`))
		}},
		"a wrong label": {revoked: true, events: []string{"Service web InvalidExportLabel"}, change: func(t *testing.T, r *rig) {
			r.put("services", newService(t, "web", `metadata: {labels: {virtual-kubelet.io/export: everyone}}`))
		}},
		"a stricter policy": {revoked: true, events: []string{"Service web GatewayNotAdmitted"}, change: func(t *testing.T, r *rig) {
			r.put("networkpolicies", newPolicy(t, ingress+"[]"))
		}},
		"the gateway's labels": {revoked: true, events: []string{"Service web GatewayNotAdmitted"}, change: func(t *testing.T, r *rig) {
			r.put("pods", newPod(t, "gateway-0", atHome, asGateway, asClient))
		}},
		"its namespace's labels": {revoked: true, events: []string{"Service web GatewayNotAdmitted"}, change: func(t *testing.T, r *rig) {
			r.put("namespaces", decode[v1.Namespace](t, `metadata: {name: gate}`))
		}},
		"a new pod that refuses": {revoked: true, events: []string{"Service web GatewayNotAdmitted"}, change: func(t *testing.T, r *rig) {
			r.put("networkpolicies", newPolicy(t, ingress+"[{ports: [{port: 8080}]}]"))
			pass(time.Second)
			r.put("pods", newPod(t, "b2", atHome, `spec: {containers: [{ports: [{containerPort: 9090}]}]}`))
		}},
		"the caller's labels": {revoked: true, change: func(t *testing.T, r *rig) {
			r.put("networkpolicies", newPolicy(t, `podSelector: {matchLabels: {app: suspect}}, policyTypes: [Egress]`))
			pass(time.Second)
			r.put("pods", newPod(t, "caller", `metadata: {labels: {app: suspect}}`))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				out := newPolicy(t, toWeb)
				out.Name = "out"
				r := newRig(t, newService(t, "web", exported), newPod(t, "b", atHome), newPod(t, "caller", asClient),
					newPod(t, "gateway-0", atHome, asGateway), newPolicy(t, admitGateway), out).start("10.1.0.2")
				allowed, revoke := context.WithCancelCause(t.Context())
				g := &grant{access: access{"far", "uid-caller", cache.NewObjectName("shop", "web"), 80}, revoke: revoke}
				must(t, r.controller.exports.add(g))
				pass(time.Second)
				must(t, context.Cause(allowed))

				test.change(t, r)
				pass(time.Second)
				equal(t, fmt.Sprintf("revoked (%v)", context.Cause(allowed)), test.revoked, allowed.Err() != nil)
				r.expectEvents(test.events...)
			})
		})
	}
}

func TestOnlyANodesOwnLivePodsMayDial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// It has no address, so that a broken check dials nothing.
		private := newService(t, "private", `spec: {clusterIPs: [None]}`)
		r := newRig(t, private, newPod(t, "caller", asClient), newPod(t, "static", asClient, mirrored),
			newPod(t, "ended", asClient, succeeded)).start("10.1.0.2")
		time.AfterFunc(podTimeout/2, func() { r.put("pods", newPod(t, "late", asClient)) })
		for _, test := range []struct {
			node, pod, service string
			want               error
		}{
			{"far", "late", "private", errNotOpen},
			{"far", "caller", "absent", errNotOpen},
			{"away", "caller", "private", errUnknownPod},
			{"far", "static", "private", errUnknownPod},
			{"far", "ended", "private", errUnknownPod},
			{"far", "unknown", "private", errUnknownPod},
		} {
			request := gateway.Request{Pod: types.UID("uid-" + test.pod), Namespace: "shop", Service: test.service, Port: 80}
			if _, _, _, err := r.controller.DialExport(t.Context(), test.node, request); !errors.Is(err, test.want) {
				t.Errorf("%s of %s to %s: got %v, want %v", test.pod, test.node, test.service, err, test.want)
			}
		}
	})
}

func TestDialExportConnectsToTheClusterIP(t *testing.T) {
	server, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer server.Close()
	port := server.Addr().(*net.TCPAddr).Port
	r := newRig(t, newService(t, "web", exported, fmt.Sprintf(`spec: {clusterIPs: [127.0.0.1], ports: [{port: %d}]}`, port)),
		newPod(t, "caller", asClient)).start("10.1.0.2")

	dialling, cancel := context.WithCancel(t.Context())
	conn, allowed, done, err := r.controller.DialExport(dialling, "far", gateway.Request{Pod: "uid-caller", Namespace: "shop", Service: "web", Port: int32(port)})
	cancel()
	must(t, err)
	equal(t, "the peer", server.Addr().String(), conn.RemoteAddr().String())
	must(t, allowed.Err())
	must(t, conn.Close())
	done()
	equal(t, "Services in use", nil, r.controller.exports.usedBy("uid-caller"))
}
