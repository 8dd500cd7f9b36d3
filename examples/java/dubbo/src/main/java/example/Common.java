package example;

import org.apache.dubbo.config.ApplicationConfig;
import org.apache.dubbo.config.RegistryConfig;
import org.apache.dubbo.config.bootstrap.DubboBootstrap;

/** Both programs take the system properties {@code registry}, {@code group} and {@code version}. */
final class Common {
    static final String GROUP = System.getProperty("group", "eu");
    static final String VERSION = System.getProperty("version", "1.0");

    static DubboBootstrap bootstrap(String name) {
        ApplicationConfig application = new ApplicationConfig(name);
        application.setQosEnable(false);
        application.setEnableFileCache(false);
        RegistryConfig registry = new RegistryConfig(System.getProperty("registry", "zookeeper://127.0.0.1:2181"));
        return DubboBootstrap.getInstance().application(application).registry(registry);
    }
}
