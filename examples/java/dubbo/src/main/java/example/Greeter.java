package example;

public interface Greeter {
    String greet(String name);
}
