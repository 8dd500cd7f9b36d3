package example;

import java.util.List;
import java.util.Map;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.cloud.client.ServiceInstance;
import org.springframework.cloud.client.discovery.DiscoveryClient;
import org.springframework.cloud.client.loadbalancer.LoadBalanced;
import org.springframework.context.annotation.Bean;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.PathVariable;
import org.springframework.web.bind.annotation.RestController;
import org.springframework.web.client.RestTemplate;

/** An ordinary Spring Cloud service. The Maven profile picks its registry. */
@SpringBootApplication
public class SpringService {
    public static void main(String[] arguments) {
        SpringApplication.run(SpringService.class, arguments);
    }

    @Bean
    @LoadBalanced
    RestTemplate restTemplate() {
        return new RestTemplate();
    }

    @RestController
    static class Routes {
        private final RestTemplate balanced;
        private final DiscoveryClient discovery;

        Routes(RestTemplate balanced, DiscoveryClient discovery) {
            this.balanced = balanced;
            this.discovery = discovery;
        }

        @GetMapping("/hello")
        String hello() {
            return "hello from Spring";
        }

        /** Calls another service by name. */
        @GetMapping("/call/{service}")
        String call(@PathVariable String service) {
            return balanced.getForObject("http://{service}/hello", String.class, service);
        }

        /** What Spring makes of a service's entries. */
        @GetMapping("/instances/{service}")
        List<Seen> instances(@PathVariable String service) {
            return discovery.getInstances(service).stream().map(Seen::new).toList();
        }
    }

    record Seen(String uri, Map<String, String> metadata) {
        Seen(ServiceInstance instance) {
            this(instance.getUri().toString(), instance.getMetadata());
        }
    }
}
