package kube

import (
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
)

// Cluster says where the API server is and how it is verified.
type Cluster struct {
	Server string
	// CA holds the PEM certificates that vouch for the API server, if any were given.
	CA []byte
	// ServerName and ProxyURL are a kubeconfig's tls-server-name and proxy-url.
	ServerName, ProxyURL string
	// Unverified says that any server is believed.
	Unverified bool
}

// WithToken returns credentials that hold the token in memory only. Without a
// token they are anonymous.
func (c Cluster) WithToken(token string) (*Credentials, error) {
	return fromConfig(c.config(&api.AuthInfo{Token: token}), "")
}

// Kubeconfig returns the content of a file for a PEM certificate and its key.
func (c Cluster) Kubeconfig(cert, key []byte) ([]byte, error) {
	return clientcmd.Write(*c.config(&api.AuthInfo{ClientCertificateData: cert, ClientKeyData: key}))
}

func (c Cluster) config(user *api.AuthInfo) *api.Config {
	const name = "default"
	return &api.Config{
		Clusters: map[string]*api.Cluster{name: {
			Server: c.Server, CertificateAuthorityData: c.CA,
			TLSServerName: c.ServerName, ProxyURL: c.ProxyURL, InsecureSkipTLSVerify: c.Unverified,
		}},
		AuthInfos:      map[string]*api.AuthInfo{name: user},
		Contexts:       map[string]*api.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}
}
