package services

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"
)

const (
	readyA    = "web 10.1.0.2 ready 20000>far/uid-a:8080"
	notReadyA = "web 10.1.0.2 20000>far/uid-a:8080"
)

// withPod runs a test in a cluster whose Service web leads to its pod a.
func withPod(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, newService(t, "web"), newPod(t, "a"), newPod(t, "b", atHome)).start("10.1.0.2")
		r.expect("at the start", readyA)
		test(t, r)
	})
}

func TestSliceFollowsAPodToItsEnd(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.put("pods", newPod(t, "a", notReady))
		r.expect("when it is not ready", notReadyA)
		r.put("pods", newPod(t, "a", terminating))
		r.expect("when it terminates", "web 10.1.0.2 terminating 20000>far/uid-a:8080")
		r.put("pods", newPod(t, "a", succeeded))
		r.expect("when it has ended")
		r.expectPorts("while clients read its last answers", []int32{20000}, []int32{20000})
		pass(time.Hour)
		r.expectPorts("in the end", nil, nil)
		r.expectWrites(4)
		r.expectEvents()
		equal(t, "Services remembered", 0, len(r.controller.servicesWithSlices()))
	})
}

func TestServicesShareAPortThatLeadsNowhereElse(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.put("services", newService(t, "www", `spec: {ports: [{targetPort: 8080}]}`))
		r.expect("with two Services", readyA, "www 10.1.0.2 ready 20000>far/uid-a:8080")
		r.put("services", newService(t, "www", `spec: {ports: [{targetPort: 9090}]}`))
		r.expect("with another target port", readyA, "www 10.1.0.2 ready 20001>far/uid-a:9090")
		r.remove("services", "www")
		r.put("pods", newPod(t, "a", `metadata: {labels: {app: debug}}`))
		r.expect("when no Service selects it")
		pass(time.Hour)
		r.expectPorts("for its open connections", []int32{20000, 20001}, []int32{20000, 20001})
		r.put("services", newService(t, "web", `spec: {selector: {app: debug}}`))
		r.expect("with a new selector", readyA)

		successor := newPod(t, "a", `metadata: {labels: {app: debug}}`)
		successor.UID = "uid-a2"
		r.put("pods", successor)
		r.expect("for a new pod of that name", "web 10.1.0.2 ready 20002>far/uid-a2:8080")
		pass(drainTimeout)
		r.expectPorts("in the end", []int32{20002}, []int32{20002})
	})
}

func TestIsolationCutsConnectionsEvenIfNoSliceCanBeDeleted(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.locked(func() { r.writeErr = errors.New("etcd is full") })
		r.put("networkpolicies", newPolicy(t, ingress+"[]"))
		pass(0)
		r.expectPorts("at once", nil, []int32{20000})
		pass(time.Minute)
		r.locked(func() { r.writeErr = nil })
		pass(lastRetry)
		r.expect("once it can")
		r.expectPorts("once it can", nil, nil)
		r.expectEvents("Pod a IsolatedByNetworkPolicy", "Service web FailedToUpdateEndpointSlices")
		r.remove("networkpolicies", "fence")
		r.expect("without the policy", "web 10.1.0.2 ready 20001>far/uid-a:8080")
	})
}

func TestAPodThatIsLabelledIntoAPolicyIsCutOff(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.put("networkpolicies", newPolicy(t, `podSelector: {matchLabels: {app: suspect}}, policyTypes: [Ingress]`))
		r.expect("while the policy is for others", readyA)
		r.put("pods", newPod(t, "a", `metadata: {labels: {app: suspect}}`))
		r.expect("with the label")
		r.expectPorts("with the label", nil, nil)
	})
}

func TestSliceFollowsItsNode(t *testing.T) {
	withPod(t, func(_ *testing.T, r *rig) {
		r.setFarState(NodeState{Member: true, DialsPods: true})
		r.expect("with no link", notReadyA)
		r.setFarState(NodeState{Member: true, Linked: true})
		r.expect("if it cannot dial")
		r.setFarState(NodeState{Member: true, Linked: true, DialsPods: true})
		r.expect("with a link", readyA)
		r.setFarState(NodeState{})
		r.expect("once it has left")
		r.expectPorts("once it has left", nil, nil)
		r.expectEvents("Service web NodeCannotDialPods")
	})
}

func TestANewGatewayChangesNoSliceOfANodeThatItAwaits(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.controller.Withdraw(t.Context())
		r.expect("when withdrawn", notReadyA)
		r.stop()
		r.put("pods", newPod(t, "c"))
		r.setFarState(NodeState{Member: true, Awaited: true, DialsPods: true})
		r.start("10.1.0.3").expect("while the node may be away, or unable to dial", notReadyA)
		r.expectPorts("meanwhile", []int32{20000}, []int32{20000})
		r.setFarState(NodeState{Member: true, Linked: true, DialsPods: true})
		r.expect("with its link", "web 10.1.0.3 ready 20000>far/uid-a:8080", "web 10.1.0.3 ready 20001>far/uid-c:8080")
		r.remove("pods", "a")
		pass(time.Hour)
		r.expectPorts("in the end", []int32{20001}, []int32{20001})
	})
}

func TestATerminatingPodServesOnlyWhileNoneIsReady(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		var writes []string
		r.client.PrependReactor("update", "endpointslices", func(action clienttesting.Action) (bool, runtime.Object, error) {
			e := action.(clienttesting.UpdateAction).GetObject().(*discoveryv1.EndpointSlice).Endpoints[0]
			r.locked(func() { writes = append(writes, e.TargetRef.Name+word(*e.Conditions.Serving, " serves")) })
			return false, nil, nil
		})
		for _, p := range []*v1.Pod{newPod(t, "c", notReady), newPod(t, "a", terminating), newPod(t, "c"), newPod(t, "c", notReady)} {
			r.put("pods", p)
			pass(time.Second)
		}
		r.locked(func() { equal(t, "the writes", []string{"a serves", "c serves", "a", "a serves", "c"}, writes) })
	})
}

func TestOthersChangesAreUndone(t *testing.T) {
	withPod(t, func(_ *testing.T, r *rig) {
		slice := r.slices()[0]
		slice.Endpoints[0].Addresses[0] = "10.6.6.6"
		r.put("endpointslices", &slice)
		r.expect("after an edit", readyA)
		r.remove("endpointslices", slice.Name)
		r.expect("after a deletion", readyA)
	})
}

func TestSlicesOfAServiceThatWentMeanwhileAreDeleted(t *testing.T) {
	withPod(t, func(_ *testing.T, r *rig) {
		r.stop()
		r.remove("services", "web")
		r.start("10.1.0.3").expect("under the next gateway")
	})
}

func TestALaggingCacheCausesNoWriteAndHidesNoSlice(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.locked(func() { r.sliceLag = 2 * time.Second })
		r.put("pods", newPod(t, "a", notReady))
		pass(0)
		r.put("pods", newPod(t, "a"))
		r.expect("when it is as the cache still shows it", readyA)
		r.controller.NodeChanged("far")
		pass(0)
		r.expectWrites(3)

		r.locked(func() { r.sliceLag = time.Minute })
		r.put("pods", newPod(t, "c"))
		r.expect("with a new pod", readyA, "web 10.1.0.2 ready 20001>far/uid-c:8080")
		pass(2 * cacheLag)
		r.remove("pods", "c")
		r.expect("without it", readyA)
		r.locked(func() { r.sliceLag = 0 })
		pass(time.Hour)
		r.expectPorts("in the end", []int32{20000}, []int32{20000})
	})
}

func TestASliceWhoseCreationWasNotAnsweredIsDeleted(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.locked(func() { r.writeErr, r.lostAnswers, r.sliceLag = errors.New("timeout"), true, time.Minute })
		r.put("pods", newPod(t, "c"))
		pass(0)
		r.locked(func() { r.writeErr = nil })
		r.remove("pods", "c")
		r.expect("without the pod", readyA)
		pass(time.Hour)
		r.expectPorts("in the end", []int32{20000}, []int32{20000})
	})
}

func TestPortsAreLimited(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.locked(func() { r.end = r.next })
		r.put("pods", newPod(t, "c"))
		pass(time.Minute)
		r.expect("with no free port", readyA)
		r.locked(func() { r.end = 30000 })
		pass(lastRetry)
		r.expect("with one", readyA, "web 10.1.0.2 ready 20001>far/uid-c:8080")

		r.remove("pods", "c")
		var ports []string
		for i := range 2 * maxPortsPerPod {
			ports = append(ports, fmt.Sprintf("{name: p%d, targetPort: %d, protocol: TCP}", i, i+1))
		}
		pass(time.Minute)
		r.put("services", newService(t, "web", "spec: {ports: ["+strings.Join(ports, ",")+"]}"))
		pass(time.Minute)
		r.locked(func() { equal(t, "ports in use", maxPortsPerPod, len(r.inUse)) })
		r.expectEvents("Service web NoGatewayPort", "Pod a NoGatewayPort")
	})
}

func TestTheNextGatewayKeepsThePorts(t *testing.T) {
	withPod(t, func(t *testing.T, r *rig) {
		r.start("10.1.0.2").expect("after a restart in place", readyA)
		r.expectWrites(1)
		r.controller.Withdraw(t.Context())
		r.put("pods", newPod(t, "c"))
		r.expect("when withdrawn", notReadyA)
		r.stop()
		r.start("10.1.0.3").expect("at a new address", "web 10.1.0.3 ready 20000>far/uid-a:8080", "web 10.1.0.3 ready 20001>far/uid-c:8080")
		equal(t, "endpoints", 2, r.controller.Endpoints())

		r.stop()
		r.remove("pods", "c")
		r.put("services", newService(t, "web", `spec: {ports: [{targetPort: 9090}]}`))
		r.start("10.1.0.3").expect("after changes in between", "web 10.1.0.3 ready 20002>far/uid-a:9090")
		r.locked(func() { equal(t, "the old port's target", "far/uid-a:8080", r.listening[20000]) })
		r.expectPorts("in the end", []int32{20000, 20002}, []int32{20000, 20002})
	})
}

func TestRecoveryTrustsNoDoubtfulSlice(t *testing.T) {
	const moved = "web 10.1.0.2 ready 20001>far/uid-a:8080"
	for name, test := range map[string]struct {
		namespace, pod string
		port           int32
		want           string
		ports          []int32
	}{
		"a pod of another namespace": {"lab", "uid-c", 25000, readyA, []int32{20000}},
		"a mirror pod":               {"shop", "uid-m", 25000, readyA, []int32{20000}},
		"a pod at home":              {"shop", "uid-b", 25000, readyA, []int32{20000}},
		"a port out of range":        {"shop", "uid-c", 10270, readyA, []int32{20000}},
		"another pod's port":         {"shop", "uid-c", 20000, moved, []int32{20001}},
	} {
		t.Run(name, func(t *testing.T) {
			withPod(t, func(t *testing.T, r *rig) {
				r.stop()
				r.put("pods", newPod(t, "c", asClient))
				r.put("pods", newPod(t, "m", mirrored))
				r.put("endpointslices", sliceFor(t, test.namespace, "forged", test.pod, test.port))
				r.start("10.1.0.2").expect("after a restart", test.want)
				r.expectPorts("after a restart", test.ports, test.ports)
			})
		})
	}
}

func TestTheGatewaysOwnSlicesAreLeftAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, sliceFor(t, "gate", "vkubelet-gateway", "", 25000)).start("10.1.0.2")
		pass(time.Minute)
		r.controller.Withdraw(t.Context())
		r.expectWrites(0)
		r.expectPorts("at the start", nil, nil)
		equal(t, "endpoints", 0, r.controller.Endpoints())
	})
}

func sliceFor(t *testing.T, namespace, service, pod string, port int32) *discoveryv1.EndpointSlice {
	return decode[discoveryv1.EndpointSlice](t, fmt.Sprintf(`
		metadata: {
			namespace: %[1]s, name: %[2]s-1, annotations: {virtual-kubelet.io/target-ports: '{"%[4]d":22}'},
			labels: {kubernetes.io/service-name: %[2]s, endpointslice.kubernetes.io/managed-by: gateway.virtual-kubelet.io}},
		ports: [{port: %[4]d}],
		endpoints: [{addresses: [10.1.0.2], conditions: {ready: true, terminating: false}, targetRef: {namespace: shop, uid: %[3]q}}]`,
		namespace, service, pod, port))
}
