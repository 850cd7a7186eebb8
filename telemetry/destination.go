package telemetry

import (
	"cmp"
	"crypto/tls"
	"net/url"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	"k8s.io/client-go/util/cert"
)

// signal is spelt as in the variables' names.
type signal string

const (
	traces  signal = "TRACES"
	metrics signal = "METRICS"
	logs    signal = "LOGS"
)

func (s signal) path() string { return strings.ToLower(string(s)) }

type protocol string

const (
	overGRPC protocol = "grpc"
	overHTTP protocol = "http/protobuf"
)

const otlpPrefix = "OTEL_EXPORTER_OTLP_"

// destination is where one signal goes, and how.
type destination struct {
	signal   signal
	protocol protocol
	url      *url.URL
	// tls is nil for an http:// URL.
	tls     *tls.Config
	headers map[string]string
	timeout time.Duration
	gzip    bool
}

// nameFor returns the signal's own variable if that is set, and else the general one.
func (v *variables) nameFor(s signal, option string) string {
	if own := otlpPrefix + string(s) + "_" + option; v.text(own) != "" {
		return own
	}
	return otlpPrefix + option
}

func (v *variables) destination(s signal) *destination {
	exporter := v.choice("OTEL_"+string(s)+"_EXPORTER", "otlp", "none")
	if exporter == "none" || exporter == "" && v.text(v.nameFor(s, "ENDPOINT")) == "" {
		return nil
	}
	to := &destination{
		signal:   s,
		protocol: cmp.Or(protocol(v.choice(v.nameFor(s, "PROTOCOL"), string(overGRPC), string(overHTTP))), overHTTP),
		timeout:  v.millis(v.nameFor(s, "TIMEOUT"), 10*time.Second),
		gzip:     v.choice(v.nameFor(s, "COMPRESSION"), "gzip", "none") == "gzip",
	}
	to.headers = v.headers(v.nameFor(s, "HEADERS"), to.protocol)
	to.url = v.endpoint(s, to.protocol)
	if secure := v.tlsConfig(s); to.url.Scheme == "https" {
		to.tls = secure
	}
	return to
}

// endpoint quotes nothing in its mistakes, as a URL may hold a password.
func (v *variables) endpoint(s signal, over protocol) *url.URL {
	name := v.nameFor(s, "ENDPOINT")
	example := "http://localhost:4318"
	if over == overGRPC {
		example = "http://localhost:4317"
	}
	text := cmp.Or(v.text(name), example)
	if insecure := v.flag(v.nameFor(s, "INSECURE")); over == overGRPC && !strings.Contains(text, "://") {
		if insecure {
			text = "http://" + text
		} else {
			text = "https://" + text
		}
	}
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || !validPort(u.Port()):
		v.refuse(name, "not an http:// or https:// URL, such as %s", example)
		return &url.URL{}
	case u.User != nil || u.RawQuery != "" || u.Fragment != "":
		v.refuse(name, "a user, query or fragment is not supported; put credentials in %sHEADERS", otlpPrefix)
	case over == overGRPC && strings.Trim(u.Path, "/") != "":
		v.refuse(name, "a gRPC endpoint has no path; remove it, or set %s=%s", v.nameFor(s, "PROTOCOL"), overHTTP)
	case over == overGRPC && u.Port() == "" && u.Scheme == "http":
		u.Host += ":80" // gRPC would assume 443
	case over == overHTTP && name == otlpPrefix+"ENDPOINT":
		u.Path, u.RawPath = strings.TrimRight(u.Path, "/")+"/v1/"+s.path(), ""
	case over == overHTTP:
		u.Path = cmp.Or(u.Path, "/")
	}
	return u
}

func validPort(port string) bool {
	n, err := strconv.ParseUint(port, 10, 16)
	return port == "" || err == nil && n > 0
}

func (v *variables) headers(name string, over protocol) map[string]string {
	grpcHeader := regexp.MustCompile(`^[\w.-]+=[ -~]*$`)
	headers := v.pairs(name)
	for key, value := range headers {
		if !httpguts.ValidHeaderFieldName(key) || !httpguts.ValidHeaderFieldValue(value) || over == overGRPC && !grpcHeader.MatchString(key+"="+value) {
			v.refuse(name, "a name or a value has a character that a header cannot carry")
		}
	}
	return headers
}

func (v *variables) tlsConfig(s signal) *tls.Config {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if name := v.nameFor(s, "CERTIFICATE"); v.text(name) != "" {
		var err error
		if config.RootCAs, err = cert.NewPool(v.text(name)); err != nil {
			v.refuse(name, "%v", err)
		}
	}
	certName, keyName := v.nameFor(s, "CLIENT_CERTIFICATE"), v.nameFor(s, "CLIENT_KEY")
	certFile, keyFile := v.text(certName), v.text(keyName)
	switch both := certName + " and " + keyName; {
	case certFile == "" && keyFile == "":
	case certFile == "" || keyFile == "":
		v.refuse(both, "set both or neither")
	case strings.Contains(keyFile, "PRIVATE KEY"):
		v.refuse(keyName, "must be the name of a file, not the key itself")
	default:
		load := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			pair, err := tls.LoadX509KeyPair(certFile, keyFile)
			return &pair, err
		}
		if _, err := load(nil); err != nil {
			v.refuse(both, "%v", err)
		}
		// Read for each connection, so that a renewal needs no restart.
		config.GetClientCertificate = load
	}
	return config
}

// KeyFiles returns the absolute paths of the exporters' private keys.
func KeyFiles(environ map[string]string) []string {
	v := &variables{environ: environ}
	var files []string
	for _, s := range []signal{traces, metrics, logs} {
		if name := v.text(v.nameFor(s, "CLIENT_KEY")); name != "" {
			path, _ := filepath.Abs(name)
			files = append(files, path)
		}
	}
	return files
}
