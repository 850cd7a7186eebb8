package agent

import (
	"crypto/tls"
	"os"
	"path/filepath"

	certutil "k8s.io/client-go/util/cert"

	"github.com/vkubelet/vkubelet/kube"
)

func (l *loader) loadCredentials() {
	c := &l.config
	if l.failed("KUBECONFIG") || l.loadJoining() {
		return
	}
	named := len(c.Kubeconfig) > 0
	if inCluster := l.environ["KUBERNETES_SERVICE_HOST"] != ""; !named && !inCluster {
		if l.environ["HOME"] == "" {
			l.refuse("KUBECONFIG", "the agent is not in a cluster, and has no HOME to look in; "+orJoin)
			return
		}
		c.Kubeconfig = PathList{filepath.Join(l.environ["HOME"], ".kube", "config")}
	}
	var err error
	if c.credentials, err = kube.LoadCredentials(c.Kubeconfig, string(c.Server)); err != nil && named {
		l.refuse("KUBECONFIG", "%w", err)
	} else if err != nil {
		l.refuse("KUBECONFIG", "%w; %s", err, orJoin)
	}
}

func (l *loader) loadCertificates() {
	const certVar, keyVar, caVar = "APISERVER_CERT_LOCATION", "APISERVER_KEY_LOCATION", "APISERVER_CA_CERT_LOCATION"
	c := &l.config
	c.clientCA = l.readAuthorities(caVar, c.ClientCAFile)
	if c.ServingCertCSR && c.CertFile != "" {
		l.refuse("VKUBELET_SERVING_CERT_CSR", "%s already gives the certificate, so unset one of them", certVar)
	}
	c.servingCert = l.readPair(certVar, keyVar, c.CertFile, c.KeyFile)
}

func (l *loader) readAuthorities(variable string, path Path) []byte {
	bundle := l.readFile(variable, path)
	if path != "" {
		_, err := certutil.ParseCertsPEM(bundle)
		l.setting(variable).refuse(err)
	}
	return bundle
}

// readPair returns nil if neither file is named, or if there is a mistake.
func (l *loader) readPair(certVar, keyVar string, certFile, keyFile Path) *tls.Certificate {
	cert, key := l.readFile(certVar, certFile), l.readFile(keyVar, keyFile)
	switch {
	case l.failed(certVar) || l.failed(keyVar) || certFile == "" && keyFile == "":
	case certFile == "":
		l.refuse(certVar, "%s needs it", keyVar)
	case keyFile == "":
		l.refuse(keyVar, "%s needs it", certVar)
	default:
		pair, err := tls.X509KeyPair(cert, key)
		if err == nil {
			return &pair
		}
		l.refuse(certVar, "it makes no pair with %s=%q: %w", keyVar, keyFile, err)
	}
	return nil
}

func (l *loader) readFile(variable string, path Path) []byte {
	if path == "" {
		return nil
	}
	data, err := os.ReadFile(string(path))
	l.setting(variable).refuse(err)
	return data
}
