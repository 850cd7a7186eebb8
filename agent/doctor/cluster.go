package doctor

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/kube"
)

func (d *doctor) clientOptions() kube.ClientOptions {
	return kube.ClientOptions{Version: d.program.Version, QPS: -1}
}

// checkCluster runs the checks in order, and reports as skipped those that an earlier failure prevents.
func (d *doctor) checkCluster() {
	left := []checkName{checkServer, checkCredentials, checkPermission, checkNode, checkReach}
	config := d.config
	d.checkKeyFiles()
	if d.skipIfWrong([]string{"KUBECONFIG", "VKUBELET_SERVER"}, left...) {
		return
	}
	if config.AwaitsCredentials {
		d.report(d.judgeAwaitedCredentials())
		d.skip("the node needs credentials first", checkServer, checkPermission, checkNode, checkReach)
		return
	}
	if config.Credentials == nil {
		d.checkFirstJoin()
		d.skip("the node has to join first", left[2:]...)
		return
	}

	cluster := examine(d, checkServer, func(ctx context.Context) (*apiServer, findings) {
		return connect(ctx, config.Credentials, d.clientOptions())
	})
	if cluster == nil {
		d.report(judgeExpiry(config.Credentials, nil, d.renewal()))
		d.skip("the API server has to be reached first", left[1:]...)
		return
	}
	if d.skipIfWrong([]string{"VKUBELET_NODE_NAME"}, left[1:]...) {
		return
	}
	who := d.identify(cluster)
	if who == nil {
		d.skip("the credentials have to work first", left[2:]...)
		return
	}
	d.cluster = cluster
	if !d.skipIfWrong([]string{"VKUBELET_NAMESPACE"}, checkPermission) {
		d.run(checkPermission, func(ctx context.Context) findings {
			return cluster.judgePermissions(ctx, *who, config)
		})
	}
	if config.Joining != nil {
		d.checkRequest(cluster, *who, certificatesv1.KubeAPIServerClientKubeletSignerName)
	}
	if config.ServingCertCSR {
		d.checkRequest(cluster, *who, certificatesv1.KubeletServingSignerName)
	}
	probe := d.checkGateway(cluster, *who)
	if !d.skipIfWrong([]string{"VKUBELET_PROVIDER", "VKUBELET_STATE_DIR", "VKUBELET_NODE_IP", "VKUBELET_LISTEN_ADDRESS"}, left[3:]...) {
		d.checkNode(cluster, probe)
		d.checkGates(cluster)
	}
}

func (d *doctor) checkRequest(cluster *apiServer, who identity, signer string) {
	d.run(checkCSR, func(ctx context.Context) findings {
		return cluster.judgeCSR(ctx, who, d.config.NodeName, signer)
	})
}

func (d *doctor) checkKeyFiles() {
	const check checkName = "key files"
	config := d.config
	d.run(check, func(context.Context) (found findings) {
		for _, path := range config.PublicSecrets() {
			found = append(found, check.Warn("%s is readable by everyone", path).Fix("chmod 600 %s", path))
		}
		if pair := config.ServingCert; pair != nil && pair.Leaf != nil {
			found = append(found, judgeLifetime(checkServing, string(config.CertFile), pair.Leaf.NotBefore, pair.Leaf.NotAfter,
				"replace it and its key; the agent reads them again by itself"))
		}
		return found
	})
}

func (d *doctor) checkNode(cluster *apiServer, probe *gatewayProbe) {
	if d.state == nil {
		d.skip(stateFirst, checkNode, checkReach)
		return
	}
	config := d.config
	settings := config.NodeSettings()
	settings.Name = config.NodeNames()[0]
	if !settings.IP.IsValid() {
		settings.IP = cluster.localIP
	}
	settings.AgentID = config.AgentID(d.state.AgentID, settings.IP)

	served := examine(d, checkNode, func(ctx context.Context) (*v1.Node, findings) {
		return cluster.judgeNode(ctx, settings, d.agentRuns())
	})
	if served == nil {
		d.skip("this agent has to be serving the Node first", checkReach)
		return
	}
	endpoint := kubeletEndpoint{Node: served, Namespace: config.Namespace, ClusterCA: config.Credentials.CA, ClientCA: config.ClientCA}
	if config.ClientCAFile == "" {
		endpoint.ClientCA = config.Credentials.CA
	}
	if config.Gateway {
		endpoint.GatewayNamespace = config.GatewayNamespace
		if !d.checkLink(cluster, probe, endpoint) {
			d.skip("the Node has to be reachable at the gateway first", checkReach)
			return
		}
	} else {
		d.report(judgeUnexpectedLink(served)...)
	}
	d.run(checkReach, func(ctx context.Context) findings { return cluster.judgeReach(ctx, endpoint) })
}

const (
	checkVersion checkName = "version"
	checkClock   checkName = "clock"

	// Signers date a certificate five minutes back, so a clock that is further
	// behind finds a new one not yet valid.
	notableSkew, harmfulSkew = 30 * time.Second, 5 * time.Minute
	maxVersionSize           = 64 << 10

	fixClock  = "set this host's clock: timedatectl set-ntp true"
	fixServer = "mend the API server: kubectl get --raw '/readyz?verbose'"
)

// apiServer is an API server that has answered.
type apiServer struct {
	// localIP is this host's end of the connection.
	localIP netip.Addr

	client   *kube.Client
	version  string
	resolver *net.Resolver
	// authorization is the header as it was sent, wherever its token came from.
	authorization atomic.Pointer[string]
}

// connect checks the way to the API server, its certificate, version and clock.
// The result is nil if there is no point in asking it more.
func connect(ctx context.Context, creds *kube.Credentials, opts kube.ClientOptions) (*apiServer, findings) {
	client, err := kube.NewClient(creds, opts)
	if err != nil {
		return nil, findings{checkServer.Fail("%v", err).Fix("correct the file that KUBECONFIG names")}
	}
	c, server := &apiServer{client: client, resolver: net.DefaultResolver}, client.URL
	response, err := c.getVersion(ctx, server)
	if err != nil {
		return nil, explainUnreachable(server, err)
	}
	defer response.Body.Close()

	found := findings{checkServer.OK("%s answers", server), c.judgeTLS(server, response.TLS)}
	var info version.Info
	switch code := response.StatusCode; {
	case code == http.StatusUnauthorized || code == http.StatusForbidden:
		found = append(found, checkVersion.Skip("the API server does not tell these credentials (%s)", response.Status))
	case code >= http.StatusInternalServerError:
		return nil, findings{checkServer.Fail("%s answers %s", server, response.Status).
			Fix("start the API server, or mend the load balancer in front of it")}
	case json.NewDecoder(io.LimitReader(response.Body, maxVersionSize)).Decode(&info) != nil || info.GitVersion == "":
		return nil, findings{checkServer.Fail("%s answers, but its /version is not that of Kubernetes (%s)", server, response.Status).
			Fix("set VKUBELET_SERVER to the address that `kubectl cluster-info` shows")}
	default:
		c.version = info.GitVersion
		found = append(found, checkVersion.OK("Kubernetes %s", c.version))
	}
	return c, append(found, judgeClock(response.Header.Get("Date"), time.Now()))
}

func (c *apiServer) getVersion(ctx context.Context, server *url.URL) (*http.Response, error) {
	var local atomic.Pointer[net.TCPAddr]
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		if addr, ok := info.Conn.LocalAddr().(*net.TCPAddr); ok {
			local.Store(addr)
		}
	}, WroteHeaderField: func(name string, values []string) {
		if strings.EqualFold(name, "Authorization") && len(values) > 0 {
			c.authorization.Store(new(values[0]))
		}
	}})
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server.JoinPath("version").String(), nil)
	if err != nil {
		return nil, err
	}
	// The typed client would keep the TLS state and the date to itself.
	response, err := c.client.CoreV1().RESTClient().(*rest.RESTClient).Client.Do(request)
	c.localIP = local.Load().AddrPort().Addr().Unmap().WithZone("")
	return response, err
}

func explainUnreachable(server *url.URL, err error) findings {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		err = wrapped.Err
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return findings{checkServer.Fail("the name %s does not resolve: %s", dns.Name, dns.Err).
			Fix("add it to DNS or /etc/hosts, or set VKUBELET_SERVER to an address that the API server's certificate names")}
	}
	if refused, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return findings{checkServer.OK("%s takes connections", server), explainDistrust(refused)}
	}
	if strings.HasPrefix(err.Error(), "getting credentials") { // client-go gives this error no type
		return findings{checkCredentials.Fail("%v", err).Fix("mend the exec command of the kubeconfig's user")}
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("no answer in time")
	}
	return findings{checkServer.Fail("cannot reach %s: %v", server, err).
		Fix("start the API server and open its port to this host, or set VKUBELET_SERVER to its address")}
}

func explainDistrust(err *tls.CertificateVerificationError) finding {
	failure := checkTLS.Fail("the API server's certificate is refused: %v", err.Err)
	if _, ok := errors.AsType[x509.HostnameError](err); ok {
		return failure.Fix("set VKUBELET_SERVER to a name that it has, or add this one to it (kubeadm: certSANs; k3s: --tls-san)")
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return failure.Fix(fixClock + "; if it is right, renew the certificate (kubeadm certs renew apiserver)")
	}
	return failure.Fix("put this cluster's CA in the kubeconfig's certificate-authority; if the cluster was made anew, run `" + programName + " reset`, which ends the pods, and join again")
}

func (c *apiServer) judgeTLS(server *url.URL, state *tls.ConnectionState) finding {
	switch {
	case state == nil:
		return checkTLS.Warn("the connection is not encrypted").Fix("give the server as an https URL")
	case c.client.Credentials.Unverified:
		return checkTLS.Warn("the API server's certificate is not checked").
			Fix("replace insecure-skip-tls-verify in the kubeconfig with certificate-authority")
	}
	return checkTLS.OK("trusted for %s until %s", server.Hostname(), formatDate(state.PeerCertificates[0].NotAfter))
}

func judgeClock(header string, now time.Time) finding {
	theirs, err := http.ParseTime(header)
	if err != nil {
		return checkClock.Skip("the API server's answer has no date")
	}
	skew, side := now.Sub(theirs).Truncate(time.Second), "ahead of"
	if skew < 0 {
		skew, side = -skew, "behind"
	}
	switch {
	case skew >= harmfulSkew:
		return checkClock.Fail("%s %s the API server's, so certificates and tokens are misjudged", skew, side).Fix(fixClock)
	case skew >= notableSkew:
		return checkClock.Warn("%s %s the API server's", skew, side).Fix(fixClock)
	}
	return checkClock.OK("within %s of the API server's", skew+time.Second) // the header has whole seconds
}

func formatDate(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 MST") }
