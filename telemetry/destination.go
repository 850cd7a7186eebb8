package telemetry

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/exporters/otlp/otlplog/otlploggrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlplog/otlploghttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdklog "go.opentelemetry.io/otel/sdk/log"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"golang.org/x/net/http/httpguts"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"k8s.io/client-go/util/cert"
)

// signal is a kind of telemetry, spelt as in the variables' names.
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

// destination is where one signal goes, and how.
type destination struct {
	signal   signal
	protocol protocol
	url      *url.URL
	// tls is nil for an http:// URL.
	tls *tls.Config
	// headerValues must be kept out of the log. The exporter reads the headers itself.
	headerValues []string
}

// destination returns nil for a signal that is not exported.
func (r *settingsReader) destination(s signal) *destination {
	exporter := r.choice("OTEL_"+string(s)+"_EXPORTER", "otlp", "none")
	if exporter == "none" || exporter == "" && r.vars[r.vars.nameFor(s, "ENDPOINT")] == "" {
		return nil
	}
	// The exporters take any time-out, and an unknown compression for none.
	r.checkNumber(r.vars.nameFor(s, "TIMEOUT"), maxMillis, wantMillis)
	r.choice(r.vars.nameFor(s, "COMPRESSION"), "gzip", "none")

	over := cmp.Or(protocol(r.choice(r.vars.nameFor(s, "PROTOCOL"), string(overGRPC), string(overHTTP))), overHTTP)
	to := &destination{signal: s, protocol: over, url: r.endpoint(s, over), headerValues: r.headerValues(s, over)}
	if config := r.tlsConfig(s); to.url.Scheme == "https" {
		to.tls = config
	}
	return to
}

// endpoint does not quote the URL in its errors, as it may hold a password.
func (r *settingsReader) endpoint(s signal, over protocol) *url.URL {
	name := r.vars.nameFor(s, "ENDPOINT")
	example := "http://localhost:4318"
	if over == overGRPC {
		example = "http://localhost:4317"
	}
	text := cmp.Or(r.vars[name], example)
	if insecure := r.isTrue(r.vars.nameFor(s, "INSECURE")); over == overGRPC && !strings.Contains(text, "://") {
		if insecure {
			text = "http://" + text
		} else {
			text = "https://" + text
		}
	}
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || !validPort(u.Port()):
		r.refuse(name, "not an http:// or https:// URL, such as %s", example)
		return &url.URL{}
	case u.User != nil || u.RawQuery != "" || u.Fragment != "":
		r.refuse(name, "a user, query or fragment is not supported; put credentials in %sHEADERS", otlpPrefix)
	case over == overGRPC && strings.Trim(u.Path, "/") != "":
		r.refuse(name, "a gRPC endpoint has no path; remove it, or set %s=%s", r.vars.nameFor(s, "PROTOCOL"), overHTTP)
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

// headerValues also refuses the headers that an exporter would accept, and then fail to send.
func (r *settingsReader) headerValues(s signal, over protocol) (values []string) {
	name := r.vars.nameFor(s, "HEADERS")
	if !sdkAccepts(variables{otlpPrefix + "HEADERS": r.vars[name]}) {
		r.refuse(name, "must be %s", wantList)
		return nil
	}
	// gRPC allows fewer characters than HTTP does.
	grpcHeader := regexp.MustCompile(`^\s*[\w.-]+\s*=[ -~]*$`)
	for entry := range strings.FieldsFuncSeq(r.vars[name], func(c rune) bool { return c == ',' }) {
		key, encoded, _ := strings.Cut(entry, "=")
		value, _ := url.PathUnescape(encoded) // the SDK has decoded it too
		value = strings.TrimSpace(value)
		if !httpguts.ValidHeaderFieldValue(value) || over == overGRPC && !grpcHeader.MatchString(key+"="+value) {
			r.refuse(name, "a name or a value has a character that a header cannot carry")
		}
		values = append(values, value)
	}
	return values
}

func (r *settingsReader) tlsConfig(s signal) *tls.Config {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if name := r.vars.nameFor(s, "CERTIFICATE"); r.vars[name] != "" {
		var err error
		if config.RootCAs, err = cert.NewPool(r.vars[name]); err != nil {
			r.refuse(name, "%v", err)
		}
	}
	certName, keyName := r.vars.nameFor(s, "CLIENT_CERTIFICATE"), r.vars.nameFor(s, "CLIENT_KEY")
	certFile, keyFile := r.vars[certName], r.vars[keyName]
	switch both := certName + " and " + keyName; {
	case certFile == "" && keyFile == "":
	case certFile == "" || keyFile == "":
		r.refuse(both, "set both or neither")
	case strings.Contains(keyFile, "PRIVATE KEY"):
		r.refuse(keyName, "must be the name of a file, not the key itself")
	default:
		load := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			pair, err := tls.LoadX509KeyPair(certFile, keyFile)
			return &pair, err
		}
		if _, err := load(nil); err != nil {
			r.refuse(both, "%v", err)
		}
		// The files are read for each connection, so that a renewal needs no restart.
		config.GetClientCertificate = load
	}
	return config
}

// The exporters read their headers, time-out and compression from the environment.
// None connects before it has something to send.

func (d *destination) spanExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	if d.protocol == overGRPC {
		return otlptracegrpc.New(ctx, otlptracegrpc.WithEndpoint(d.url.Host), otlptracegrpc.WithTLSCredentials(d.credentials()))
	}
	return otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(d.url.String()), otlptracehttp.WithTLSClientConfig(d.tls))
}

func (d *destination) metricExporter(ctx context.Context) (sdkmetric.Exporter, error) {
	if d.protocol == overGRPC {
		return otlpmetricgrpc.New(ctx, otlpmetricgrpc.WithEndpoint(d.url.Host), otlpmetricgrpc.WithTLSCredentials(d.credentials()))
	}
	return otlpmetrichttp.New(ctx, otlpmetrichttp.WithEndpointURL(d.url.String()), otlpmetrichttp.WithTLSClientConfig(d.tls))
}

func (d *destination) logExporter(ctx context.Context) (sdklog.Exporter, error) {
	if d.protocol == overGRPC {
		return otlploggrpc.New(ctx, otlploggrpc.WithEndpoint(d.url.Host), otlploggrpc.WithTLSCredentials(d.credentials()))
	}
	return otlploghttp.New(ctx, otlploghttp.WithEndpointURL(d.url.String()), otlploghttp.WithTLSClientConfig(d.tls))
}

func (d *destination) credentials() credentials.TransportCredentials {
	if d.tls == nil {
		return insecure.NewCredentials()
	}
	return credentials.NewTLS(d.tls)
}

const (
	failureInterval = 5 * time.Minute
	// maxFailureLength cuts off a collector's answer, which an error quotes.
	maxFailureLength = 500
	// minSecretLength keeps a header such as "tenant=1" from blanking every digit.
	minSecretLength = 4
)

// failureLog is the SDK's error handler. It logs a failed export at most once in failureInterval.
type failureLog struct {
	log       *slog.Logger
	sometimes rate.Sometimes
	// hide takes out the headers' values, which a collector may echo.
	hide *strings.Replacer
}

func newFailureLog(log *slog.Logger, s settings) *failureLog {
	var secrets []string
	for _, to := range s.destinations() {
		for _, value := range to.headerValues {
			secrets = append(secrets, value)
			// A collector may quote a token without its scheme.
			secrets = append(secrets, strings.Fields(value)...)
		}
	}
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, secret := range secrets {
		if len(secret) >= minSecretLength {
			pairs = append(pairs, secret, "[hidden]")
		}
	}
	return &failureLog{log: log, sometimes: rate.Sometimes{Interval: failureInterval}, hide: strings.NewReplacer(pairs...)}
}

func (f *failureLog) Handle(err error) {
	// Shutdown cancels the export in flight, and logs its own warning.
	if errors.Is(err, context.Canceled) || status.Code(err) == codes.Canceled {
		return
	}
	f.sometimes.Do(func() {
		text := f.hide.Replace(err.Error())
		f.log.Warn("cannot export telemetry; dropping it until the collector takes it again",
			"error", text[:min(len(text), maxFailureLength)], "quietFor", failureInterval.String())
	})
}
