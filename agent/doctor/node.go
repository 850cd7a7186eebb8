package doctor

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/node"
)

const (
	checkTaint checkName = "taint"

	// readTheLog is the advice where only the agent knows more.
	readTheLog = "read what the agent says: journalctl -u " + programName + " -n 50"
)

// judgeNode checks whose the Node is, its conditions and its taint. It returns the
// Node if this agent is running and serves it.
func (c *apiServer) judgeNode(ctx context.Context, settings node.Settings, running bool) (*v1.Node, findings) {
	name := settings.Name
	object, err := c.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err) && running:
		return nil, findings{checkNode.Fail("the agent is running, but has not registered %s", name).Fix(readTheLog)}
	case apierrors.IsNotFound(err):
		return nil, findings{checkNode.OK("the name %s is free; the agent will register it", name)}
	case apierrors.IsForbidden(err):
		return nil, findings{checkNode.Skip("these credentials may not read it")}
	case err != nil:
		return nil, findings{checkNode.Fail("cannot read %s: %v", name, err).Fix(fixServer)}
	}

	var ready v1.NodeCondition
	if i := slices.IndexFunc(object.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady }); i >= 0 {
		ready = object.Status.Conditions[i]
	}
	holder := settings.HolderOf(object)
	ours := holder == node.ThisAgent
	var found findings
	switch {
	case holder == node.RealKubelet:
		return nil, findings{checkNode.Fail("%s belongs to a kubelet (%s)", name, object.Status.NodeInfo.KubeletVersion).
			Fix("choose another VKUBELET_NODE_NAME or, if that kubelet is gone for good: kubectl delete node %s", name)}
	case !ours && (ready.Status == v1.ConditionTrue || ready.Status == v1.ConditionFalse):
		return nil, findings{checkNode.Fail("%s is served by another agent, or by this one with another address or state directory", name).
			Fix("stop that agent, after which this one takes over within a minute, or choose another VKUBELET_NODE_NAME")}
	case !ours:
		found = append(found, checkNode.OK("nothing serves %s; the agent will take it over", name))
	case !running:
		found = append(found, checkNode.Warn("%s is this agent's, which is not running", name).Fix("systemctl start "+programName))
	default:
		found = judgeConditions(object, ready)
	}
	found = append(found, judgeTaint(object, settings))
	if !ours || !running {
		return nil, found
	}
	return object, found
}

func judgeConditions(object *v1.Node, ready v1.NodeCondition) findings {
	var found findings
	switch ready.Status {
	case v1.ConditionTrue:
		found = append(found, checkNode.OK("%s is Ready, and served by this agent", object.Name))
	case v1.ConditionFalse:
		// A provider words its reason as "what is wrong: what to do".
		found = append(found, checkNode.Fail("%s is not Ready: %s", object.Name, ready.Message).
			Fix("do as that says; the agent needs a restart only for a new setting"))
	default:
		found = append(found, checkNode.Fail("the agent is running, but its heartbeat does not arrive: %s", ready.Message).Fix(readTheLog))
	}
	for _, kind := range node.Pressure(object) {
		found = append(found, checkNode.Warn("it has %s, so it refuses and evicts pods", kind).
			Fix("free some of that resource on this host; the limits are VKUBELET_EVICTION_MEMORY and VKUBELET_EVICTION_DISK"))
	}
	for _, c := range object.Status.Conditions {
		if c.Type == v1.NodeNetworkUnavailable && c.Status == v1.ConditionTrue {
			found = append(found, checkNode.Warn("it gets no new pods: %s", c.Message).Fix("mend that; the agent notices by itself"))
		}
	}
	if object.Spec.Unschedulable {
		found = append(found, checkNode.Warn("it is cordoned").Fix("kubectl uncordon %s", object.Name))
	}
	return found
}

func judgeTaint(object *v1.Node, settings node.Settings) finding {
	switch command := settings.TaintCommand(object); {
	case command != "":
		return checkTaint.Warn("the Node's differs from the configuration, and a node may not change its own").Fix("%s", command)
	case settings.Untainted:
		return checkTaint.OK("none, as configured")
	}
	return checkTaint.OK("%s, which pods must tolerate to run here", settings.Taint.ToString())
}

const (
	checkKubeletAPI checkName = "kubelet API"
	checkClientCA   checkName = "client CA"
	checkHostname   checkName = "host name"

	fixServing = "an API server with --kubelet-certificate-authority needs a certificate from that CA: " +
		"set VKUBELET_SERVING_CERT_CSR=true and approve the CSR, or set APISERVER_CERT_LOCATION and APISERVER_KEY_LOCATION"
	fixClientCA = "set APISERVER_CA_CERT_LOCATION to the CA of the API server's --kubelet-client-certificate " +
		"(k3s: a copy of /var/lib/rancher/k3s/server/tls/client-ca.crt)"
	fixEgress   = "k3s and RKE2 reach kubelets through a tunnel of their own agents: start the servers with --egress-selector-mode=disabled"
	fixHostname = "start the API server with --kubelet-preferred-address-types=InternalIP,Hostname, or put the node's name in its DNS"
	fixRoute    = "open the port to the control plane, or set VKUBELET_NODE_IP to an address that it reaches"
)

// kubeletEndpoint is a served Node, and what its kubelet API is set up with.
type kubeletEndpoint struct {
	Node      *v1.Node
	Namespace string
	// ClusterCA vouches for the API server, and ClientCA for clients of the kubelet API.
	ClusterCA, ClientCA []byte
	// GatewayNamespace is empty unless the agent uses the gateway.
	GatewayNamespace string
}

// behindGateway reports whether the Node advertises a port of the gateway.
func (e kubeletEndpoint) behindGateway() bool { return gateway.EndpointOf(e.Node).IsValid() }

func (e kubeletEndpoint) address(kind v1.NodeAddressType) string {
	for _, address := range e.Node.Status.Addresses {
		if address.Type == kind {
			return address.Address
		}
	}
	return ""
}

func (e kubeletEndpoint) hostPort() string {
	return net.JoinHostPort(e.address(v1.NodeInternalIP), strconv.Itoa(int(e.Node.Status.DaemonEndpoints.KubeletEndpoint.Port)))
}

func (e kubeletEndpoint) isLoopback() bool {
	ip, _ := netip.ParseAddr(e.address(v1.NodeInternalIP))
	return ip.IsLoopback()
}

// judgeReach has the API server call the node. Where the credentials do not allow
// that, as a node's own do not, it says so and looks for the usual obstacles.
func (c *apiServer) judgeReach(ctx context.Context, e kubeletEndpoint) findings {
	// In parallel, as a firewall can hold up either until ctx ends.
	dialled := make(chan findings, 1)
	go func() { dialled <- dialKubeletAPI(ctx, e) }()
	reach := c.callNode(ctx, e)
	found := <-dialled
	switch reach.Level {
	case levelOK:
		// The call works, so the warnings of possible obstacles do not apply.
		found = slices.DeleteFunc(found, func(f finding) bool { return f.Level != levelOK })
	case levelSkip:
		found = append(found, c.obstacles(ctx, e)...)
	}
	return append(found, reach)
}

func (c *apiServer) callNode(ctx context.Context, e kubeletEndpoint) finding {
	core := c.client.CoreV1()
	body, err := doOnce(ctx, core.RESTClient().Get().Resource("nodes").Name(e.Node.Name).SubResource("proxy").Suffix("healthz"))
	if !isRefusedByServer(err, body) {
		return explainCall(e, body, err)
	}
	why, command := "these credentials may not have it call the node", fmt.Sprintf("kubectl get --raw /api/v1/nodes/%s/proxy/healthz", e.Node.Name)
	if e.isLoopback() {
		command = "kubectl logs POD, for any pod on this node"
	}
	if !apierrors.IsForbidden(err) {
		why = "its node proxy refuses this address, and no pod's log could be asked for"
	}

	// A log request takes the same path, and unlike the node proxy it may go to a loopback address.
	for _, pod := range c.boundPods(ctx, e.Node.Name, e.Namespace) {
		i := slices.IndexFunc(pod.Status.ContainerStatuses, func(s v1.ContainerStatus) bool { return s.State.Running != nil })
		if i < 0 {
			continue
		}
		container := pod.Status.ContainerStatuses[i].Name
		body, err = doOnce(ctx, core.Pods(pod.Namespace).GetLogs(pod.Name, &v1.PodLogOptions{Container: container, TailLines: new(int64(0))}))
		if !isRefusedByServer(err, body) {
			return explainCall(e, body, err)
		}
		if e.isLoopback() {
			command = fmt.Sprintf("kubectl logs -n %s %s -c %s --tail=1", pod.Namespace, pod.Name, container)
		}
		break
	}
	return checkReach.Skip("not established whether the API server reaches %s: %s; an administrator can tell", e.hostPort(), why).Run("%s", command)
}

// doOnce does not retry, and asks for errors that can be read as text.
func doOnce(ctx context.Context, request *rest.Request) ([]byte, error) {
	return request.SetHeader("Accept", "application/json, */*").MaxRetries(0).DoRaw(ctx)
}

// nodeRefusal starts the kubelet API's own 403.
const nodeRefusal = "Forbidden (user="

// isRefusedByServer reports whether the API server never tried the node.
func isRefusedByServer(err error, body []byte) bool {
	return apierrors.IsForbidden(err) && !strings.Contains(string(body), nodeRefusal) ||
		apierrors.IsBadRequest(err) && strings.Contains(string(body), "address not allowed")
}

// explainCall matches the message, as the API server passes on its own client's errors as text.
func explainCall(e kubeletEndpoint, body []byte, err error) finding {
	if err == nil {
		return checkReach.OK("the API server reaches the node at %s", e.hostPort())
	}
	message := messageOf(body, err)
	failure := checkReach.Fail("the API server's call to %s fails: %s", e.hostPort(), message)
	switch has := func(part string) bool { return strings.Contains(message, part) }; {
	case has("healthz check failed"):
		return checkReach.Fail("the API server reaches the node, which is not healthy: %s", message).Fix(readTheLog)
	case has("x509:"), has("tls: internal error"):
		return failure.Fix(fixServing)
	case apierrors.IsUnauthorized(err):
		return checkReach.Fail("the API server reaches the node, which does not know its client certificate (401)").Fix(fixClientCA)
	case has(nodeRefusal):
		return failure.Fix("kubectl create clusterrolebinding apiserver-kubelet --clusterrole=system:kubelet-api-admin --user=THAT_USER")
	case has("no such host"), has("lookup "):
		return failure.Fix(fixHostname)
	case has("Bad Gateway"), has("code 502"):
		return failure.Fix(fixEgress)
	case e.behindGateway():
		return failure.Fix(fixGatewayRoute)
	case e.GatewayNamespace != "":
		return failure.Fix(fixRoute + ", or unset VKUBELET_GATEWAY_KUBELET_API")
	}
	return failure.Fix(fixRoute + "; a node that can take no connections needs deploy/kubernetes/gateway.yaml and VKUBELET_GATEWAY=true")
}

// messageOf takes the reason from a Status or from the node's own text.
func messageOf(body []byte, err error) string {
	var status metav1.Status
	if json.Unmarshal(body, &status) != nil {
		status.Message = strings.TrimSpace(string(body))
	}
	return cmp.Or(status.Message, err.Error())
}

// dialKubeletAPI connects from this host to the published address. The gateway's means nothing
// here, so a node behind it is called at its own.
func dialKubeletAPI(ctx context.Context, e kubeletEndpoint) findings {
	address := e.hostPort()
	if e.behindGateway() {
		address = e.Node.Annotations[gateway.DirectAnnotation]
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	switch {
	case err != nil && e.behindGateway():
		return findings{checkServing.Skip("this host cannot connect to the node's own address, which nothing else needs: %v", err)}
	case err != nil:
		// Only a warning: behind NAT a host often cannot reach its own public address.
		return findings{checkKubeletAPI.Warn("this host cannot connect to the published address: %v", err).
			Fix("make VKUBELET_NODE_IP an address of this host that VKUBELET_LISTEN_ADDRESS covers, or forward the port")}
	}
	defer conn.Close()
	// Nothing is sent, and the certificate is judged below.
	client := tls.Client(conn, &tls.Config{InsecureSkipVerify: true})
	if err := client.HandshakeContext(ctx); err != nil {
		return findings{checkKubeletAPI.Fail("no TLS handshake at %s: %v", address, err).Fix(readTheLog)}
	}
	return findings{checkKubeletAPI.OK("this host reaches it at %s", address), judgeServed(client.ConnectionState().PeerCertificates, e)}
}

func judgeServed(chain []*x509.Certificate, e kubeletEndpoint) finding {
	address := e.address(v1.NodeInternalIP)
	if e.behindGateway() && chain[0].VerifyHostname(address) != nil {
		return checkServing.Warn("the one served does not name the gateway's address %s, so a client that checks it refuses it", address).
			Fix("approve the node's newest CSR, or add that address to the certificate in APISERVER_CERT_LOCATION")
	}
	err := verify(chain, e.ClusterCA, address)
	if err == nil {
		return checkServing.OK("the cluster's CA vouches for the one served, until %s", formatDate(chain[0].NotAfter))
	}
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return checkServing.Warn("the one served is not from the cluster's CA, which matters if logs or metrics-server fail with x509").Fix(fixServing)
	}
	return checkServing.Warn("a client that checks the one served refuses it: %v", err).Fix(fixServing)
}

// obstacles are the signs, seen from this host, that the API server's call would fail.
func (c *apiServer) obstacles(ctx context.Context, e kubeletEndpoint) findings {
	var found findings
	switch own := clientChain(c.client.Credentials); {
	case len(e.ClientCA) == 0:
		found = append(found, checkClientCA.Fail("there is none, so the API server's certificate gets 401").Fix(fixClientCA))
	case len(own) > 0 && verify(own, e.ClientCA, "") != nil:
		found = append(found, checkClientCA.Warn("it did not sign the agent's own certificate, so the API server's will probably get 401").Fix(fixClientCA))
	}
	if strings.Contains(c.version, "+k3s") || strings.Contains(c.version, "+rke2") {
		found = append(found, checkReach.Warn("with this distribution's defaults they fail with 502").Fix(fixEgress))
	}
	if e.behindGateway() {
		return append(found, c.gatewayObstacles(ctx, e)...)
	}
	name := e.address(v1.NodeHostName)
	if e.isLoopback() {
		if !c.localIP.IsLoopback() {
			found = append(found, checkKubeletAPI.Warn("its address is a loopback one, and the API server's is not").Fix("set VKUBELET_NODE_IP=%s", c.localIP))
		}
	} else if _, err := c.resolver.LookupHost(ctx, name); err != nil {
		found = append(found, checkHostname.Warn(`%s does not resolve here, which matters if logs fail with "no such host"`, name).Fix(fixHostname))
	}
	return found
}
